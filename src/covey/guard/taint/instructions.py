"""Decides which files may reach an agent as instructions, which a model takes for trusted text."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from covey.guard import instruction_files
from covey.guard.instruction_files import InstructionFile
from covey.guard.rules import Rule
from covey.guard.taint.files import TIME_RESOLUTION_SECONDS, stored_names
from covey.guard.workspace import Place, Workspace
from covey.journal import taints
from covey.journal.store import Store


class InstructionFilter:
    """`workspaces` are the policy's for the project's folder, and then for a separate workspace."""

    def __init__(
        self, workspaces: Sequence[Workspace], source_rules: Sequence[Rule], store: Store
    ) -> None:
        self._workspaces, self._store, self._project = workspaces, store, workspaces[0].root
        self._source_rules = [rule for rule in source_rules if rule.covers("read")]
        self._protected = cache(workspaces[0].instruction_paths)

    def refusal(self, file: InstructionFile) -> str | None:
        """Why the file must not be read. Its taint is a matter for `tainted`."""
        if reason := self._workspaces[0].instruction_refusal(file) or self.restriction(file):
            return reason
        if not self._is_protected(file):
            return "agents could change it unasked. Move it into the folder that it is for."
        return None

    def restriction(self, file: InstructionFile) -> str | None:
        """What the policy has against the file."""
        for workspace, place in self._places(file):
            if file.importer and (refusal := workspace.refusal(place.relative)):
                return f"it {refusal.reason}."
            for rule in filter(place.is_under, workspace.rules):
                # A rule without a path is about each use of the tool, and singles out no file.
                if rule.restricts and rule.pattern and rule.covers("read"):
                    return f"the {rule} restricts it."
        if (source := self._source_rule(file)) and source.restricts:
            if source.where:
                return f"{source.where} covers it."
            return f'policy.untrusted has "{source.text}".'
        return None

    def rule_on(self, tool: str, name: str) -> Rule | None:
        """The `ask` or `deny` rule for a call of `tool` with this name."""
        rules = (
            rule for rule in self._workspaces[-1].rules if rule.restricts and rule.covers(tool)
        )
        return next((rule for rule in rules if rule.matches_name(name)), None)

    async def tainted(self, files: Sequence[InstructionFile]) -> dict[str, str]:
        """The names of the files that an exposed agent has written, each with the reason."""
        names = {file: self._stored_names(file) for file in files if not self._source_rule(file)}
        wanted = [*{name for each in names.values() for name in each}]
        found = {}
        for row in await self._store.read(partial(taints.rows_of_files, names=wanted)):
            for file in (file for file, own in names.items() if row.name in own):
                if not row.is_pending or await self._changed_during(row.stored.writer, file):
                    sources = ", ".join(map(str, row.stored.taint.sources))
                    found[file.name] = (
                        f"an agent wrote it after reading untrusted text from {sources}. Review "
                        f'it, and then add "read({file.name})" to policy.trusted.'
                    )
        return found

    async def _changed_during(self, step: str, file: InstructionFile) -> bool:
        """A running command taints its whole workspace, but not files older than its run."""
        ends = await self._store.ends(step.partition("/")[0])
        try:
            return not ends or file.path.stat().st_ctime >= ends[0].at - TIME_RESOLUTION_SECONDS
        except OSError:
            return True

    def _stored_names(self, file: InstructionFile) -> set[str]:
        return stored_names([file.path, self._project / file.name], self._project)

    def _is_protected(self, file: InstructionFile) -> bool:
        """Only a subfolder's file can reach what is not protected, by an import or a link."""
        if not instruction_files.is_nested(self._project, file.chain[-1].name):
            return True
        if not file.path.is_relative_to(self._project):
            return False
        relative = file.path.relative_to(self._project).as_posix()
        nested = tuple(instruction_files.above(self._project, relative))
        is_own = self._workspaces[0].own_depth(relative) is not None
        return is_own or file.path in self._protected(nested)

    def _source_rule(self, file: InstructionFile) -> Rule | None:
        rules = [
            rule
            for workspace, place in self._places(file)
            for rule in workspace.anchored(self._source_rules)
            if place.is_under(rule)
        ]
        return max(rules, key=lambda rule: rule.restricts, default=None)

    def _places(self, file: InstructionFile) -> Iterator[tuple[Workspace, Place]]:
        for workspace in self._workspaces:
            paths = (file.path, self._project / file.name)
            if inside := [path for path in paths if path.is_relative_to(workspace.root)]:
                real, written = (_relative(inside[n], workspace) for n in (0, -1))
                yield workspace, Place(file.path, real, written)


def _relative(path: Path, workspace: Workspace) -> str:
    return path.relative_to(workspace.root).as_posix()
