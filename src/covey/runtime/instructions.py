"""Reads a project's instructions, skills and commands, without those that cannot be trusted.

Files are read when an agent needs them, since the answer depends on the agent's rules and on the
labels in the journal.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from covey.execution.context import Context, frame_of
from covey.execution.protocols import Restriction
from covey.execution.threads import invoke
from covey.guard import instruction_files
from covey.guard.instruction_files import Audience, InstructionFile, Reader
from covey.guard.policy import own_rules
from covey.guard.rules import Rule
from covey.guard.taint.instructions import InstructionFilter
from covey.guard.workspace import Workspace
from covey.project import instructions
from covey.runtime.config import RuntimeConfig
from covey.tools import skill
from covey.types.errors import ConfigError, CoveyError

if TYPE_CHECKING:
    from covey.project.commands import Command

logger = logging.getLogger("covey")


class ProjectInstructions:
    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        # Once each, and not for each row of a batch.
        self._warn: Callable[[str], None] = cache(partial(logger.warning, "%s"))

    @cached_property
    def project(self) -> Path:
        return self._config.folder.resolve()

    def file_filter(
        self, workspace: Path, own: Iterable[Restriction] = (), hidden: Iterable[Rule] = ()
    ) -> InstructionFilter:
        """`own` are the rules of an agent and of its callers, and `hidden` those of its run."""
        config, policy = self._config, self._config.settings.policy
        rules = policy.rules(own, [*config.registry.guards.rules, *hidden])
        bounds = [
            Workspace(root, self.project, config.store.path, rules, policy.paths)
            for root in dict.fromkeys([self.project, workspace])
        ]
        sources = [*config.knowledge.rules.untrusted, *policy.source_rules()]
        return InstructionFilter(bounds, sources, config.store)

    async def at_start(self, ctx: Context, audience: Audience) -> dict[str, str]:
        names = instruction_files.at_top(self.project, audience)
        return await self._texts(ctx, partial(instructions.at_start, names=names)) if names else {}

    async def for_paths(
        self, ctx: Context, audience: Audience, touched: Sequence[str], given: Collection[str]
    ) -> dict[str, str]:
        root = frame_of(ctx).run.workspace  # Also in a worktree, whose paths are the same.
        spellings = [each for path in touched if (each := self._spellings(root, path))]
        found = instructions.candidates(self.project, audience, [each[0] for each in spellings])
        if not (names := [name for name in found if name not in given]):
            return {}
        paths = [path for each in spellings for path in each]
        return await self._texts(ctx, partial(instructions.for_paths, names=names, paths=paths))

    async def skills(self, ctx: Context, wanted: Sequence[str]) -> dict[str, str]:
        tool = self._config.registry.tools.get(skill.NAME)
        known = tool.skills if isinstance(tool, skill.SkillTool) else ()
        file_filter, texts = self._filter_for(ctx), {}
        for each in (e for name in wanted for e in known if e.is_meant_by(name)):
            if rule := file_filter.rule_on(skill.NAME, each.name):
                self._warn(f'the skill "{each.name}" is not preloaded: the {rule} restricts it.')
            elif problem := await self.problem_with(ctx, each.file):
                self._warn(problem)
            elif not each.by_name_only:
                texts[each.name] = each.text_in(Workspace(ctx.workspace, self.project))
        return texts

    async def problem_with(self, ctx: Context, name: str) -> str | None:
        file, file_filter = InstructionFile.named(self.project, name), self._filter_for(ctx)
        reason = file_filter.restriction(file)
        reason = reason or (await frame_of(ctx).run.journal_call(file_filter.tainted([file]))).get(
            name
        )
        return reason and file.left_out(reason)

    def commands(self, warn: Callable[[str], object] | None = None) -> "list[Command]":
        """The slash commands, for a list of them. To run one, use `expand_command`."""
        from covey.project.commands import command_files, command_in

        warn = warn or self._warn
        reader = Reader(self.project, self.file_filter(self._config.workspace).refusal, warn)
        found = []
        for file in filter(None, map(reader.read, command_files(self.project).values())):
            try:
                found.append(command_in(file))
            except ConfigError as error:
                warn(str(error))
        return found

    async def expand_command(self, line: str) -> str | None:
        """The prompt for a typed line such as `/review 12`, or None if it names no command.

        Raises `ConfigError` if the command's file is broken or cannot be trusted.
        """
        from covey.project.commands import command_files, command_in, split_line

        typed = split_line(line)
        if not (typed and (name := command_files(self.project).get(typed[0]))):
            return None
        file_filter, problems = self.file_filter(self._config.workspace), list[str]()
        if not (file := Reader(self.project, file_filter.refusal, problems.append).read(name)):
            raise ConfigError(problems[0])
        if reason := (await file_filter.tainted([file])).get(name):
            raise ConfigError(file.left_out(reason))
        for warning in (command := command_in(file)).warnings:
            self._warn(warning)
        return command.expand(typed[1])

    async def _texts(
        self, ctx: Context, select: Callable[[Reader], list[InstructionFile]]
    ) -> dict[str, str]:
        file_filter = self._filter_for(ctx)
        files = await invoke(partial(select, Reader(self.project, file_filter.refusal, self._warn)))
        # After reading, since a file gets its taint before its text.
        tainted = await frame_of(ctx).run.journal_call(file_filter.tainted(files)) if files else {}
        texts: dict[Path, tuple[str, str]] = {}
        for file in files:
            if file.name in tainted:
                self._warn(file.left_out(tainted[file.name]))
            elif file.text.strip() and not any(each.name in tainted for each in file.chain):
                texts.setdefault(file.path, (file.name, file.text.strip()))
        return dict(texts.values())

    def _filter_for(self, ctx: Context) -> InstructionFilter:
        hidden = self._config.knowledge.rules.hidden_from(ctx.user, ctx.labels)
        return self.file_filter(frame_of(ctx).run.workspace, own_rules(frame_of(ctx)), hidden)

    def _spellings(self, workspace: Path, given: str) -> list[str]:
        """A touched path from the project's top, and from the top of a workspace that is a copy."""
        found: list[str] = []
        with suppress(CoveyError):
            place = (bounds := Workspace(workspace)).locate(given)
            if place.path.is_relative_to(self.project):
                inside = place.path.relative_to(self.project)
                found += [inside.as_posix()] * (".covey" not in inside.parts)
            if bounds.root not in self.project.parents:
                found += [place.relative, place.written]
        return found
