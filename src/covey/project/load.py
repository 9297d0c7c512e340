"""Finds a project's agents, tools and workflows. A broken file loses only what it defines."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from covey.adapters.base import Adapter
from covey.adapters.catalogue import adapter_for, is_part
from covey.adapters.computer.ui_agent import UiAgent
from covey.adapters.foreign import ForeignAgent
from covey.agents.model import ModelAgent
from covey.execution.middleware.hooks import Hook
from covey.execution.protocols import Agent
from covey.execution.tool import Tool
from covey.guard.grants.guardian import GuardianSettings
from covey.guard.hooks.hook import CommandHook
from covey.guard.hooks.scripts import modules_of, scripts_of
from covey.guard.instruction_files import AGENTS_FILE
from covey.guard.project_guards import ProjectGuards
from covey.project.configuration import (
    read_claude_settings,
    read_configuration,
    read_with_recovery,
)
from covey.project.discovery import (
    agent_files,
    misnamed_files,
    python_files,
    skill_files,
    stem_of,
    workflow_files,
)
from covey.project.importers.claude_settings import ClaudeSettings
from covey.project.importers.json_settings import AgentDefaults
from covey.project.importers.tool_names import ProjectTools
from covey.project.markdown import ProjectContext, agent_from, frontmatter, hooks_in, read_agent
from covey.project.naming import MarkdownAgent, disambiguate, drop_claude_delegates
from covey.project.problems import Problem, broken_skill
from covey.project.python import Importer, was_imported
from covey.project.skills import read_skill
from covey.project.source import MAX_FILE_BYTES, Source, parse_yaml, read_text
from covey.project.workflows import (
    WorkflowFile,
    reducers_in,
    require_blocks_apply,
    workflow_in,
    workflows_in,
)
from covey.tools import skill
from covey.tools.builtin import BUILTIN_NAMES
from covey.types.errors import ConfigError
from covey.types.text import decode_lossy
from covey.types.values import Json
from covey.workflows.workflow import Workflow

_HOOK = re.compile(r"(@|covey\.)(before|after|on_error)\b|^\w+ *= *(before|after|on_error)\(", re.M)
_HAS_HOOKS = re.compile(r"^hooks *:", re.M)
_DECORATED = re.compile(r"^@covey\.\w+", re.M)
_DEFINED = re.compile(r"(?:^(?:async )?def |\bname *= *[\"']|Agent\(\s*[\"'])([\w.-]+)", re.M)


@dataclass(slots=True)
class Project:
    keywords: dict[str, Any]
    """Keyword arguments for `Runtime`."""
    problems: list[Problem] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    importer: Importer | None = None
    aliases: dict[str, list[str]] = field(default_factory=dict)
    agent_folders: Sequence[str] = ()
    """Agent folders in addition to the default ones."""
    guards: ProjectGuards = field(default_factory=ProjectGuards)
    settings: Source | None = None
    """`covey.yaml`."""


def load_project(
    folder: Path, overrides: Mapping[str, Any], importer: Importer | None = None
) -> Project:
    """With the `importer` of an earlier load, no Python file is run again."""
    keywords, settings = read_configuration(folder, overrides)
    keywords["tools"] = list(keywords.get("tools", ()))  # They are iterated twice.
    project = Project(keywords, overrides=overrides, importer=importer)
    _Loader(folder, project, read_claude_settings(folder), recover=False).load(settings)
    return project


def load_with_recovery(folder: Path) -> tuple[Project, Source]:
    """Loads a project, skipping its mistakes. Also returns the source of its settings.

    The result is for finding more mistakes and must never run: restrictions or hooks may be lost.
    """
    found: list[str] = []
    keywords, settings = read_with_recovery(folder, found.append)
    claude = read_claude_settings(folder, found.append)
    project = Project(keywords, [*map(Problem, found)])
    _Loader(folder, project, claude, recover=True).load(settings)
    return project, settings.with_warnings(*claude.warnings)


class _NameTable:
    """Agents or tools by name. If two share a name, both are left out as ambiguous."""

    def __init__(self, kind: str, problems: list[Problem]) -> None:
        self._kind = kind
        self._problems = problems
        self._first: dict[str, tuple[Any, str]] = {}
        self._clashes: set[str] = set()

    def add(self, item: Agent | Tool, where: str) -> None:
        name = item.name
        first, there = self._first.setdefault(name, (item, where))
        if first is not item:
            self._clashes.add(name)
            clash = f'{where}: the {self._kind} "{name}" is also defined in {there}. Rename one.'
            if self._kind == "tool" and name in BUILTIN_NAMES:
                raise ConfigError(clash)  # Otherwise the built-in tool would replace both.
            self._problems.append(Problem(clash, frozenset([name])))

    @property
    def names(self) -> set[str]:
        return set(self._first)

    def unambiguous(self) -> list[Any]:
        return [item for name, (item, _) in self._first.items() if name not in self._clashes]


class _Loader:
    """With `recover`, a mistake is reported, and loading continues with the rest of its file."""

    def __init__(
        self, folder: Path, project: Project, claude: ClaudeSettings, *, recover: bool
    ) -> None:
        self._recover = recover
        self._folder = folder
        self._claude = claude
        self._agent_hooks: dict[str, tuple[CommandHook, ...]] = {}
        self._unreadable: dict[str, str] = {}
        self._project = project
        self._importer = project.importer = project.importer or Importer(folder)
        self.agents = _NameTable("agent", project.problems)
        self.tools = _NameTable("tool", project.problems)
        self.hooks: list[Hook] = []
        self.adapters: dict[str, Adapter] = {}
        self._adapted: dict[tuple[str, int], ForeignAgent] = {}

    def load(self, settings: Source) -> None:
        folder, project = self._folder, self._project
        for path in python_files(folder):
            text = _lossy_text(path)
            with self._recoverable(*_DEFINED.findall(text)):
                self._load_python(path, text)
        for name in settings.value["agents"]:
            self._load_declared(name, settings.within("agents").within(name))
        for kind in ("pools", "strategies"):  # The runtime makes these from its settings.
            for name in settings.value[kind]:
                project.sources.setdefault(name, settings.within(kind).within(name))
        for path in workflow_files(folder):
            self._load_workflows(path)
        self._load_skills(skill_files(folder))
        if (folder / AGENTS_FILE).is_file():
            with self._recoverable():  # An unreadable file must fail before any agent starts.
                read_text(folder / AGENTS_FILE, AGENTS_FILE)
        self._load_markdown(settings.value["defaults"])
        for path in python_files(folder, nested=True):
            self._check_nested(path)
        for path, right in misnamed_files(folder):
            problem = f"{self._name(path)}: this file is not read. Rename it to {right}."
            self._report(problem, stem_of(Path(right)))
        self._load_verifier()
        project.settings, project.guards = settings, self._guards()
        self._add_to(project.keywords)

    def _add_to(self, keywords: dict[str, Any]) -> None:
        """Puts the project's own agents, tools, hooks and adapters before the caller's."""
        agents, given = self.agents.unambiguous(), keywords.get("agents", ())
        if isinstance(given, Mapping):
            keywords["agents"] = {each.name: each for each in agents} | dict(given)
        else:
            keywords["agents"] = [*agents, *given]
        keywords["tools"] = [*self.tools.unambiguous(), *keywords.get("tools", ())]
        keywords["middleware"] = [*self.hooks, *keywords.get("middleware", ())]
        keywords["adapters"] = self.adapters | dict(keywords.get("adapters") or {})

    def _load_python(self, path: Path, text: str) -> None:
        try:
            module = self._importer.module(path)
        except ConfigError as error:
            names = _DEFINED.findall(text)
            # Fail the whole load if the file may hold a hook, which may guard other agents, or a
            # replacement for a built-in tool, which may be stricter. An unreadable file might.
            if not text or _HOOK.search(text) or ("tool" in text and set(names) & {*BUILTIN_NAMES}):
                raise
            self._report(error, *names)
            return
        source = Source(self._name(path), None, code=text)
        for name, value in list(vars(module).items()):
            if isinstance(value, type) or (name.startswith("_") and not isinstance(value, Hook)):
                continue
            if isinstance(value, Tool):
                self.tools.add(value, source.name)
            elif isinstance(value, Hook):
                if value not in self.hooks:
                    self.hooks.append(value)
            elif isinstance(value, Adapter):
                self.adapters[name] = value
            elif isinstance(value, ForeignAgent) or adapter_for(value):
                if path.parent.name == "agents" and not is_part(value):
                    self._add_foreign(name, value, source)
            elif _is_agent(value):
                if isinstance(value, UiAgent):
                    value = value.called(value.options.get("name", name))
                self.agents.add(value, source.name)
                self._project.sources.setdefault(value.name, source)

    def _add_foreign(self, variable: str, value: object, source: Source) -> None:
        """An object that two files share, by an import, is registered once."""
        agent = value if isinstance(value, ForeignAgent) else ForeignAgent(value)
        agent = agent.called(agent.options.get("name", variable))
        if self._adapted.setdefault((agent.name, id(value)), agent) is agent:
            self.agents.add(agent, source.name)
            self._project.sources.setdefault(agent.name, source)

    def _load_declared(self, name: str, source: Source) -> None:
        try:
            self._add(source.value.agent(name, self._importer.find), source)
        except ConfigError as error:
            self._report(f"{source.at('output')}: {error}", name)

    def _load_skills(self, paths: Sequence[Path]) -> None:
        """People keep a copy of a skill for each program, so the first with a name wins."""
        found: dict[str, skill.Skill] = {}
        for path in paths:
            try:
                read = read_skill(path, self._name(path))
                found.setdefault(read.name, read)
                self._claude.warnings += _skill_hook_warnings(path, self._name(path))
            except ConfigError as error:
                self._report(error, *map(broken_skill, [path.parent.name, *_declared_name(path)]))
        if found and skill.NAME not in self._tool_names():
            self.tools.add(skill.skill_tool(list(found.values())), self._name(paths[0]))

    def _load_markdown(self, defaults: AgentDefaults) -> None:
        """Loads last, since a name in these files means the project's own tool or agent first."""
        project = self._project
        project_tools = ProjectTools(self._tool_names(), [*project.keywords["mcp_servers"]])
        context = ProjectContext(
            self._importer.find, project_tools, defaults, has_instructions=True
        )
        project.agent_folders = defaults.folders
        found = []
        for path in agent_files(self._folder, defaults.folders):
            try:
                source, body = read_agent(path, self._name(path))
                source = self._without_mistakes(source, frontmatter)
                agent, source = self._markdown_agent(source, body, stem_of(path), context)
                found.append(MarkdownAgent(agent, source))
            except ConfigError as error:
                names = [stem_of(path), *_declared_name(path)]
                self._report(error, *names)
                if _HAS_HOOKS.search(_lossy_text(path)):
                    self._unreadable |= dict.fromkeys(names, str(error))
        found, project.aliases = disambiguate(found, self.agents.names)
        known = self._agent_names().union(project.aliases, (each.agent.name for each in found))
        for each in found:
            agent, source = drop_claude_delegates(each, known)
            self._agent_hooks[agent.name], source = hooks_in(source)
            self._add(agent, source)

    def _guards(self) -> ProjectGuards:
        claude, own = self._claude, {name: h for name, h in self._agent_hooks.items() if h}
        hooks = [*claude.hooks, *chain(*own.values())]
        scripts = tuple(
            path
            for hook in hooks
            for find in (scripts_of, modules_of)
            for path in find(hook, self._folder)
        )
        if where := claude.hooks_disabled_at:
            claude.warnings += [f"{where}: this turns off {hook}." for hook in hooks]
            return ProjectGuards(tuple(claude.rules), scripts=scripts)
        unreadable = {n: why for n, why in self._unreadable.items() if n not in self.agents.names}
        return ProjectGuards(
            tuple(claude.rules), tuple(claude.hooks), own, unreadable, claude.env, scripts
        )

    def _markdown_agent(
        self, source: Source, body: str, stem: str, context: ProjectContext
    ) -> tuple[ModelAgent, Source]:
        with self._recoverable():
            return agent_from(source, body, stem, context)
        source.checked(frontmatter)  # Once that passes, only `output` can be at fault.
        rest = replace(source, value=source.value | {"output": None})
        return agent_from(rest, body, stem, context)

    def _agent_names(self) -> set[str]:
        given = self._project.keywords.get("agents", ())
        names = given if isinstance(given, Mapping) else (getattr(a, "name", "") for a in given)
        return self.agents.names.union(names, *(each.names for each in self._project.problems))

    def _tool_names(self) -> set[str]:
        given = self._project.keywords.get("tools", ())
        names = {getattr(each, "name", None) or getattr(each, "__name__", "") for each in given}
        broken = (each.names for each in self._project.problems if ".py:" in each.message)
        return self.tools.names.union(names, *broken)

    def _without_mistakes(self, source: Source, validate: Callable[[Json], object]) -> Source:
        rest = source.without_mistakes(validate, self._report) if self._recover else None
        return rest or source

    def _load_workflows(self, path: Path) -> None:
        file_name = self._name(path)
        try:
            file = parse_yaml(read_text(path, file_name), file_name)
            file = self._without_mistakes(file, WorkflowFile.model_validate)
            sources = workflows_in(file)
        except ConfigError as error:
            written = re.findall(r"^ {1,4}([\w.-]+): *$", _lossy_text(path), re.MULTILINE)
            self._report(error, path.stem, *written)
            return
        loaded = {}
        for name in sources:
            validate = partial(workflow_in, file, name)
            try:
                source = sources[name] = self._without_mistakes(sources[name], validate)
                workflow = source.checked(validate)
                with self._recoverable():
                    self._import_reducers(workflow, source)
                loaded[name] = workflow
            except ConfigError as error:
                self._report(error, name)
        try:
            if len(loaded) == len(sources) and not _names_dropped_step(file, sources.values()):
                with self._recoverable():
                    require_blocks_apply(file, list(loaded.values()))
        except ConfigError as error:
            self._report(error, *loaded)
            return
        for name, workflow in loaded.items():
            self._add(workflow, sources[name])

    def _import_reducers(self, workflow: Workflow[Any], source: Source) -> None:
        for reference in reducers_in(workflow):
            try:
                self._importer.find(reference)
            except ConfigError as error:
                raise ConfigError(f"{source.mention(reference)}: {error}") from None

    def _load_verifier(self) -> None:
        """Imports the guardian's verifier now, before an agent could write such a module."""
        guardian = self._project.keywords.get("guardian")
        if not isinstance(guardian, GuardianSettings):
            return
        if isinstance(reference := guardian.aps.verify, str) and ":" in reference:
            try:
                aps = guardian.aps.model_copy(update={"verify": self._importer.find(reference)})
                self._project.keywords["guardian"] = guardian.model_copy(update={"aps": aps})
            except ConfigError as error:
                self._report(f"covey.yaml: guardian.aps.verify: {error}")

    def _check_nested(self, path: Path) -> None:
        text, name = _lossy_text(path), self._name(path)
        if (found := _DECORATED.search(text)) and not was_imported(path):
            line = text.count("\n", 0, found.start()) + 1
            advice = f"Move it up to {name.partition('/')[0]}/, or import it from a file there."
            problem = f"{name}:{line}: Python files in subfolders are not loaded. {advice}"
            self._report(problem, *_DEFINED.findall(text))

    def _add(self, agent: Agent, source: Source) -> None:
        self.agents.add(agent, source.at())
        self._project.sources[agent.name] = source

    def _report(self, error: ConfigError | str, *names: str) -> None:
        self._project.problems.append(Problem(str(error), frozenset(names)))

    @contextmanager
    def _recoverable(self, *names: str) -> Iterator[None]:
        """With `recover`, reports an error in the block and continues after the block."""
        try:
            yield
        except ConfigError as error:
            if not self._recover:
                raise
            self._report(error, *names)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def _names_dropped_step(file: Source, workflows: Iterable[Source]) -> bool:
    """Whether a rule at the top of the file may be about a step that error recovery dropped."""
    lost = {word for source in workflows for word in source.lost}
    rules = [block for key, block in file.value.items() if key != "orchestration"]
    entries = [str(entry) for block in rules if isinstance(block, dict) for entry in block]
    return any(lost.intersection(entry.split("_to_")) for entry in entries)


def _is_agent(value: object) -> bool:
    # Look on the type, so that a module or a proxy that has every attribute is not matched.
    runs = inspect.iscoroutinefunction(getattr(type(value), "run", None))
    return runs and isinstance(value, Agent)


def _skill_hook_warnings(path: Path, name: str) -> list[str]:
    head = "".join(re.findall(r"(?s)\A\s*---.*?\n---", _lossy_text(path)))
    if not (found := _HAS_HOOKS.search(head)):
        return []
    line = head.count("\n", 0, found.start()) + 1
    return [f"{name}:{line}: a skill's hooks have no effect in covey. Move them to an agent."]


def _declared_name(path: Path) -> list[str]:
    found = re.search(r"^name:(.*)", _lossy_text(path), re.MULTILINE)
    return [found[1].strip().strip("\"'")] if found else []


def _lossy_text(path: Path) -> str:
    """What can be read of a file, however broken."""
    try:
        with path.open("rb") as file:
            head = file.read(MAX_FILE_BYTES)
        return re.sub(r"\r\n?", "\n", decode_lossy(head))
    except OSError:
        return ""
