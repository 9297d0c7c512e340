"""Finds mistakes before anything runs, while they still cost nothing."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from covey.adapters.declared import remote_tool
from covey.adapters.foreign import ForeignAgent
from covey.agents.model import ModelAgent
from covey.execution.middleware.budget import require_price
from covey.execution.protocols import Agent, traits_of
from covey.project.problems import Diagnostic, Severity, broken_skill, diagnostics_of
from covey.runtime.checks.context import AGENT_KEYS, TOOL_KEYS, CheckContext
from covey.runtime.checks.rules import Entry, own_entries
from covey.runtime.services import RuntimeServices, is_relative, model_names
from covey.runtime.tool_lookup import is_misspelt
from covey.tools import skill
from covey.tools.builtin import BUILTIN_NAMES
from covey.types.defaults import with_defaults
from covey.types.errors import ConfigError, unknown
from covey.types.events import Terms
from covey.types.schema import mismatch
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.runtime.checks.workflows import WorkflowChecker


def preflight(services: RuntimeServices, agent: Agent, terms: Terms, task: Json = None) -> None:
    """Raise for every mistake at once. `task` is checked against the input schema, if given."""
    checker = Checker(services, terms, [agent])
    mistakes = list(checker.mistakes())
    found = list(dict.fromkeys(str(each) for each in mistakes if each.severity == "error"))
    schema = traits_of(agent).input_schema
    if task is not None and schema is not None:
        input = with_defaults(task.get("input"), schema)
        if wrong := mismatch(input, schema):
            found.append(f'the input does not fit the input_schema of "{agent.name}": {wrong}')
    if found:
        raise ConfigError("\n".join(found))
    for each in checker.omissions:
        services.tool_lookup.warn(str(each))


def warn_of_unknown_tools(services: RuntimeServices) -> None:
    """Warn of unknown tools, which a listing of the agents would silently leave out."""
    for _, warning in unknown_tools_of_agents(services):
        services.tool_lookup.warn(str(warning))


def unknown_tools_of_agents(services: RuntimeServices) -> Iterator[tuple[str, Diagnostic]]:
    """Each agent's name with each mistake in its list of tools. No MCP server is asked."""
    checker = Checker(services, Terms(), ())
    for name, agent in services.agents.items():
        if isinstance(agent, ModelAgent):
            context = CheckContext(agent, services.registry.sources.get(name))
            for each in checker.tools(context, agent):
                if not any(str(each) in str(known) for known in services.registry.problems):
                    yield name, each


class Checker:
    """Finds what would fail in `roots`, or in an agent that they are known to call."""

    def __init__(self, services: RuntimeServices, terms: Terms, roots: Iterable[Agent]) -> None:
        self.services = services
        self.terms = terms
        self._roots = list(roots)
        self.omissions: list[Diagnostic] = []
        """Warnings about what an agent's file asks for but the agent will run without."""

    def mistakes(self) -> Iterator[Diagnostic]:
        sources, capped = self.services.registry.sources, self.terms.budget.get("usd") is not None
        waiting = deque(CheckContext(root, sources.get(root.name), capped) for root in self._roots)
        seen: set[tuple[int, bool]] = set()
        cycles: set[frozenset[int]] = set()
        for entry in self.services.rules.policy:
            for severity, message in self.rule(entry):
                yield self._omission_if_warning(self.in_policy(entry, severity, message))
        while waiting:
            context = waiting.popleft()
            agent, traits = context.agent, traits_of(context.agent)
            if traits.budget and traits.budget.usd is not None:
                context = replace(context, capped=True)
            if (id(agent), context.capped) in seen:
                continue
            seen.add((id(agent), context.capped))
            yield from self._check_agent(context)
            always_calls = traits.kind in ("workflow", "pool", "strategy")
            inside = (*context.inside, agent) if always_calls else ()
            below = []
            for member in traits.members:
                if (found := self._find(member)) is None:
                    yield from self.missing(context, "agent", str(member))
                elif traits.kind == "strategy" and traits_of(found).kind != "pool":
                    message = f'"{found.name}" is an agent, but not a pool'
                    yield context.mistake(found.name, message, AGENT_KEYS)
                elif found not in inside:
                    named = isinstance(member, str) and self.services.registry.entry(member)
                    source = sources.get(named) if named else context.source
                    below_a_model = context.below_a_model or isinstance(agent, ModelAgent)
                    below.append(CheckContext(found, source, context.capped, inside, below_a_model))
                else:
                    cycle = inside[inside.index(found) :]
                    if (ids := frozenset(map(id, cycle))) not in cycles:
                        cycles.add(ids)
                        names = " -> ".join(each.name for each in (*cycle, found))
                        message = f"a cycle: {names}. To repeat, use a loop."
                        yield context.mistake(found.name, message, AGENT_KEYS)
            # To find every cycle, walk chains of workflows depth first.
            if inside:
                waiting.extendleft(reversed(below))
            else:
                waiting += below

    def missing(self, context: CheckContext, what: str, name: str) -> Iterator[Diagnostic]:
        error = str(self.services.registry.missing(what, name))
        if self.services.registry.is_broken(name):
            yield from diagnostics_of(error)
        else:
            yield context.unknown(what, name, error)

    def tool(self, context: CheckContext, name: str) -> Iterator[Diagnostic]:
        if not self.services.tool_lookup.may_have_tool(name):
            yield from self.missing(context, "tool", name)

    def tools(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        registry = self.services.registry
        unknown_tools: list[tuple[str, Diagnostic]] = []
        for name in agent.toolset.wanted:
            if not isinstance(name, str) or (name == skill.NAME and agent.skills):
                continue
            if registry.is_broken(name) or not agent.ignore_unknown_tools:
                yield from self.tool(context, name)
            elif is_misspelt(name, self.project_tools()):
                yield from self.unknown_tool(context, name)
            else:
                unknown_tools += [(name, each) for each in self.unknown_tool(context, name)]
        yield from map(self._omission, _merged(unknown_tools))
        for name in agent.collections:
            if problem := self.services.knowledge.problem_with(name):
                yield context.mistake(name, problem, ["knowledge"])
        for name in agent.toolset.withheld:
            # A misspelt name leaves the agent with the tool that was meant to be withheld.
            if name not in BUILTIN_NAMES and "." not in name:
                yield from map(self._omission, self.unknown_tool(context, name))

    def project_tools(self) -> list[str]:
        """The tools that the project adds to the built-in tools."""
        return [name for name in self.services.registry.own_tools if name != skill.NAME]

    def unknown_tool(self, context: CheckContext, name: str) -> Iterator[Diagnostic]:
        """Report an unknown tool of an agent that can run without the tool."""
        if not self.services.tool_lookup.may_have_tool(name):
            server, dot, _ = name.rpartition(".")
            problem = unknown("tool", name, self.services.registry.tools, lists_choices=False)
            if dot and "*" not in server:
                problem = f'unknown tool "{name}". There is no MCP server called "{server}".'
            elif name == skill.NAME:
                problem = f'unknown tool "{name}". The project has no skills.'
            yield context.mistake(name, problem, TOOL_KEYS)

    def skills(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        preloaded = agent.preloaded_skills
        preloaded = [preloaded] if isinstance(preloaded, str) else preloaded
        names = [*(agent.skill_names if agent.skills else ()), *preloaded]
        tool = self.services.registry.tools.get(skill.NAME) if names else None
        known = tool.skills if isinstance(tool, skill.SkillTool) else ()
        for name in dict.fromkeys(names):
            if meant := [each for each in known if each.is_meant_by(name)]:
                if name in preloaded and all(each.by_name_only for each in meant):
                    problem = f'"{name}" is not preloaded, since it has disable-model-invocation.'
                    yield self._omission(context.mistake(name, problem, ["skills"]))
            elif self.services.registry.is_broken(broken_skill(name)):
                yield from self.missing(context, "skill", broken_skill(name))
            elif name != "*":
                problem = unknown("skill", name, [each.name for each in known])
                mistake = context.mistake(name, problem, ["skills"])
                yield self._omission(mistake) if agent.ignore_unknown_tools else mistake

    def rule(self, entry: Entry) -> Iterator[tuple[Severity, str]]:
        """What is wrong with an `ask` or `deny` rule."""
        if found := self.services.rules.unmatched(entry, self._roots):
            yield "error" if found.is_certain else "warning", found.message

    def in_policy(self, entry: Entry, severity: Severity, message: str) -> Diagnostic:
        project = self.services.config.project
        if project and project.settings and project.overrides.get("policy") is None:
            where = project.settings.mention(entry.text, [entry.verdict])
            return next(diagnostics_of(f"{where}: {message}", severity))
        return Diagnostic(None, None, severity, message)

    def _omission_if_warning(self, mistake: Diagnostic) -> Diagnostic:
        return self._omission(mistake) if mistake.severity == "warning" else mistake

    def _omission(self, mistake: Diagnostic) -> Diagnostic:
        self.omissions.append(warning := replace(mistake, severity="warning"))
        return warning

    def access(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        """For `covey check` only. In a run, an access mistake just causes one refused call."""
        yield from ()

    def behavior(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        try:
            agent.sampling(self.services)
        except ConfigError as error:
            yield context.mistake("behavior", str(error))

    def models(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        if agent.inherits_model and context.below_a_model:
            return
        try:
            for model in self.services.choose_models(agent.model, self.terms):
                self.services.require(model)
                if context.capped:
                    require_price(model)
        except ConfigError as error:
            named = model_names(agent.model, self.services.config)
            if self.terms.model or all(map(is_relative, named)):  # Not the agent's own choice.
                yield Diagnostic(None, None, "error", str(error))
            else:
                yield context.mistake("model", str(error))

    def _check_agent(self, context: CheckContext) -> Iterator[Diagnostic]:
        agent = context.agent
        for entry in own_entries(traits_of(agent).restrictions):
            for severity, message in self.rule(entry):
                yield self._omission_if_warning(
                    context.mistake(entry.text, message, [entry.verdict], severity)
                )
        if isinstance(agent, ModelAgent):
            for warning in context.source.warnings if context.source else ():
                yield from map(self._omission, diagnostics_of(warning))
            yield from self.tools(context, agent)
            yield from self.skills(context, agent)
            yield from self.access(context, agent)
            yield from self.behavior(context, agent)
            yield from self.models(context, agent)
        elif remote := remote_tool(agent):
            yield from self.tool(context, remote)
        elif isinstance(agent, ForeignAgent):
            try:
                self.services.registry.adapters.require(agent.adapter)
            except ConfigError as error:
                yield context.mistake(agent.adapter, str(error))
        elif traits_of(agent).kind == "workflow":
            yield from self._workflows.mistakes(context)

    @cached_property
    def _workflows(self) -> "WorkflowChecker":
        from covey.runtime.checks.workflows import WorkflowChecker

        return WorkflowChecker(self.services.registry, self._roots)

    def _find(self, wanted: Agent | str) -> Agent | None:
        return self.services.registry.find(wanted) if isinstance(wanted, str) else wanted


def _merged(unknown_tools: Iterable[tuple[str, Diagnostic]]) -> Iterator[Diagnostic]:
    """Merge unknown tools that have the same advice, or no advice, into one diagnostic."""
    alike: dict[str, dict[str, Diagnostic]] = defaultdict(dict)
    for name, mistake in unknown_tools:
        alike[mistake.message.removeprefix(f'unknown tool "{name}".')][name] = mistake
    for advice, mistakes in alike.items():
        first, *more = mistakes.values()
        names = ", ".join(f'"{name}"' for name in mistakes)
        yield replace(first, message=f"unknown tools {names}.{advice}") if more else first
