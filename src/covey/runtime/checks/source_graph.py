"""Which untrusted sources can reach each agent, going by who may call whom.

This is the static counterpart of `execution/taint.py`, and errs on the side of more sources.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent, traits_of
from covey.runtime.checks.tool_risks import ToolRisks
from covey.runtime.services import RuntimeServices
from covey.types.schema import referenced
from covey.types.taint import WEBHOOK, Source
from covey.types.values import Json
from covey.workflows.patterns.hierarchical import HierarchicalSpec
from covey.workflows.patterns.supervisor.spec import SupervisorSpec, is_glob
from covey.workflows.spec import ALL_RESULTS, Position, Spec
from covey.workflows.step import is_wait
from covey.workflows.workflow import Workflow

# An agent's nodes: what its callers give it, what it reads by itself, and what it returns.
_GIVEN, _READ, _RESULT = "given", "read", "result"
_Team = tuple[Agent | str, ...]


class SourceGraph:
    """A graph whose edges carry sources. A result never carries what another caller gave."""

    def __init__(self, services: RuntimeServices, risks: ToolRisks) -> None:
        self._services, self._risks = services, risks
        self._edges: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._sources: dict[Hashable, set[str]] = defaultdict(set)
        self._signals: dict[str, set[str]] = defaultdict(set)
        self._teams: dict[Hashable, list[Agent]] = {}
        self._agents = {id(agent): agent for agent in services.agents.values()}
        self._named = cache(services.registry.find)  # A name must always give the same object.
        self._waiting = deque(self._agents.values())
        self._add_webhooks()
        while self._waiting:
            self._add_agent(self._waiting.popleft())
        self._propagate()

    @property
    def agents(self) -> list[Agent]:
        """The project's agents, and those that they call, such as built-in roles."""
        return [*self._agents.values()]

    def sources_of(self, agent: Agent) -> set[str]:
        return self._sources[_GIVEN, id(agent)] | self._sources[_READ, id(agent)]

    def callees(self, agent: ModelAgent) -> Iterator[tuple[str, Agent]]:
        """The agents that the model may call, each with the tool that calls it."""
        for tool, team in self._teams_of(agent):
            yield from ((tool, each) for each in self._teams[tool, *map(_key, team)])

    def members(self, agent: Agent) -> list[Agent]:
        spec = agent.spec if isinstance(agent, Workflow) else None
        globs = filter(is_glob, spec.workers) if isinstance(spec, SupervisorSpec) else ()
        return self._find([*traits_of(agent).members, *globs])

    def _add_webhooks(self) -> None:
        for name, trigger in self._services.config.settings.triggers.items():
            source = str(Source(WEBHOOK, name))
            if trigger.signal:
                self._signals[trigger.signal.name].add(source)
            elif trigger.webhook and trigger.run:
                for agent in self._find([self._services.registry.entry(trigger.run)]):
                    self._sources[_GIVEN, id(agent)].add(source)

    def _add_agent(self, agent: Agent) -> None:
        given, read, result = ((part, id(agent)) for part in (_GIVEN, _READ, _RESULT))
        self._sources[read].update(self._risks.sources_read_by(agent))
        if not _is_choice(traits_of(agent).output_schema):
            self._link([read], [result])
            if self._risks.is_source(agent):
                self._sources[result].add(agent.name)
        if isinstance(agent, ModelAgent):
            for tool, team in self._teams_of(agent):
                self._add_team(agent, tool, team)
        elif isinstance(agent, Workflow):
            self._add_steps(agent, agent.spec)
        else:
            self._add_calls([given], self.members(agent), [read])

    def _teams_of(self, agent: ModelAgent) -> Iterator[tuple[str, _Team]]:
        if agent.handoffs:
            yield "handoff", _as_team(agent.handoffs)
        if any(tool.name == "delegate" for tool in self._risks.tools_of(agent)):
            yield "delegate", ("*",) if agent.agents is None else _as_team(agent.agents)

    def _add_team(self, agent: Agent, tool: str, team: _Team) -> None:
        """Agents with the same team share its nodes, or `agents: "*"` would be quadratic."""
        if (key := (tool, *map(_key, team))) not in self._teams:
            found = self._find(team)
            self._teams[key] = [e for e in found if not self._risks.is_denied(tool, e.name)]
            self._add_calls([(_GIVEN, key)], self._teams[key], [(_RESULT, key)])
        self._link([(_GIVEN, id(agent)), (_READ, id(agent))], [(_GIVEN, key)])
        self._link([(_RESULT, key)], [(_READ, id(agent))])

    def _add_steps(self, workflow: Agent, spec: Spec) -> None:
        given, read, others = ((part, id(workflow)) for part in (_GIVEN, _READ, "others"))
        # A fallback or a team's member may be given any result, and may stand in for any step.
        uses = Counter(map(id, self.members(workflow)))
        uses -= Counter(map(id, self._find(step.agent for step in spec.steps())))
        rest = [self._agents[each] for each in uses]
        self._add_calls([given, read], rest, [read, others])
        for position in spec.positions():
            if (step := position.step) is None:
                continue
            seen, result = (_GIVEN, id(step)), (_RESULT, id(workflow), step.name)
            earlier = [(_RESULT, id(workflow), name) for name in _received(spec, position)]
            self._link([given, *earlier], [seen])
            if isinstance(spec, HierarchicalSpec):
                self._link([others], [seen])
            self._link([others], [result])
            wait = step.agent
            if is_wait(wait) and wait.key == "wait_for" and not _is_choice(wait.schema):
                for node in (read, result):
                    self._sources[node] |= self._signals[wait.name]
            for agent in self._find([step.agent]):
                self._add_calls([seen], [agent], [read, result])
                if not _is_choice(traits_of(agent).output_schema):
                    self._link([seen], [result])

    def _add_calls(
        self, inputs: Sequence[Hashable], callees: Sequence[Agent], outputs: Sequence[Hashable]
    ) -> None:
        self._link(inputs, [(_GIVEN, id(each)) for each in callees])
        self._link([(_RESULT, id(each)) for each in callees], outputs)

    def _link(self, starts: Iterable[Hashable], ends: Sequence[Hashable]) -> None:
        for start in starts:
            self._edges[start] += ends

    def _find(self, wanted: Iterable[Agent | str]) -> list[Agent]:
        """Unknown names are left out, since the other checks report them."""
        found: list[Agent] = []
        for each in wanted:
            if isinstance(each, str) and "*" in each:
                found += (a for name, a in self._services.agents.items() if fnmatchcase(name, each))
            else:
                agent = self._named(each) if isinstance(each, str) else each
                if agent and not is_wait(agent):
                    found.append(agent)
        for agent in found:
            if id(agent) not in self._agents:
                self._agents[id(agent)] = agent
                self._waiting.append(agent)
        return found

    def _propagate(self) -> None:
        waiting = deque(node for node, sources in self._sources.items() if sources)
        while waiting:
            sources = self._sources[node := waiting.popleft()]
            for end in self._edges[node]:
                if not sources <= self._sources[end]:
                    self._sources[end] |= sources
                    waiting.append(end)


def _as_team(given: Any) -> _Team:
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def _key(agent: Agent | str) -> Hashable:
    return agent if isinstance(agent, str) else id(agent)


def _received(spec: Spec, position: Position) -> Sequence[str]:
    """The steps whose labels a step gets. See `Flow._inputs`."""
    step = position.step
    assert step is not None
    if "item" in position.extras:  # The item may come from any step.
        return spec.names()
    wanted, is_in_group = spec.receives(step), bool(spec.groups() or position.extras)
    has_own_task = step.input is None and not any(step.expressions())
    if wanted is None or is_in_group or not has_own_task or {*wanted} & {*ALL_RESULTS}:
        return position.before
    received = {*map(spec.step_called, wanted)}
    return [name for name in position.before if name in received]


def _is_choice(schema: Json) -> bool:
    """Whether every value of the schema has only numbers, booleans and fixed choices."""

    def is_fixed(part: Json, outer: tuple[str, ...] = ()) -> bool:
        if not isinstance(part, dict):
            return False
        if ref := part.get("$ref"):
            return ref not in outer and is_fixed(referenced(ref, schema), (*outer, ref))
        if "enum" in part or "const" in part:
            return True
        if part.get("type") == "object" and not part.get("additionalProperties"):
            parts = [*part.get("properties", {}).values()]
        else:
            parts = part.get("anyOf", [])
        is_scalar = part.get("type") in ("number", "integer", "boolean", "null")
        return is_scalar or (bool(parts) and all(is_fixed(each, outer) for each in parts))

    return is_fixed(schema)
