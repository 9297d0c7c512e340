"""Marks the path that a run took on its workflow's chart."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from urllib.parse import unquote

from covey.execution.step_state import StepState
from covey.reports.tree import status_of
from covey.server.run_cache import CachedRun
from covey.server.service import Service
from covey.types.errors import ConfigError
from covey.types.values import Json
from covey.workflows.chart import Arrow, Chart, Node
from covey.workflows.graph import chart_of
from covey.workflows.workflow import Workflow

IDLE, PASSED = "idle", "passed"
# A node shows the first of these statuses that any of its steps has, or else its last step's.
_DOMINANT_STATUSES = ("waiting", "running", "interrupted")
_UNFINISHED = (*_DOMINANT_STATUSES, "cancelled")


def graph_of(service: Service, cached: CachedRun) -> dict[str, Json] | None:
    """The run's graph, or None if the run's agent is not a workflow.

    The workflow is drawn as it was recorded. Nested workflows use their current definitions.
    """
    state, registry = cached.state, service.services.registry
    try:
        agent = registry.agent(state.started.agent, state.root.definition if state.root else None)
    except ConfigError:
        return None
    if not isinstance(agent, Workflow):
        return None
    chart = chart_of(agent, registry.find, {})
    path = _Path(chart, cached)
    path.follow(None, [state.root] if state.root else [])
    return {
        "nodes": [
            {"id": id, "label": node.label, "shape": node.shape, "box": node.box}
            | {"status": path.status.get(id, IDLE), "steps": len(path.steps[id])}
            | {"step": path.steps[id][-1].key if path.steps[id] else None}
            for id, node in chart.nodes.items()
        ],
        "arrows": [asdict(arrow) | {"taken": arrow in path.taken} for arrow in chart.arrows],
    }


class _Path:
    """Routes can share a step's name, so a node counts only if the decisions lead to it."""

    def __init__(self, chart: Chart, cached: CachedRun) -> None:
        self._chart, self._cached = chart, cached
        self._leaving: dict[str, list[Arrow]] = defaultdict(list)
        self._arriving: dict[str, list[Arrow]] = defaultdict(list)
        for arrow in chart.arrows:
            self._leaving[arrow.start].append(arrow)
            self._arriving[arrow.end].append(arrow)
        self.steps: dict[str, list[StepState]] = defaultdict(list)
        self.status: dict[str, str] = {}
        self.taken: set[Arrow] = set()

    def follow(self, box: str | None, calls: list[StepState]) -> None:
        """Mark the path inside `box`. `calls` are the calls of the workflow that is drawn there."""
        if not calls:
            return
        nodes = list(self._inside(box))
        own = [step for call in calls for step in _own_steps(call)]
        named = {node.step for node in nodes}
        found = {node.id: _steps_of(node, own, named, calls) for node in nodes}
        decisions = {
            (note.data["rule"], bool(note.data["outcome"]))
            for step in (*calls, *(each for each in own if each.action == "group"))
            for note in self._cached.decisions.get(step.key, ())
            if note.topic == "decision"
        }
        # Nodes are in flow order, except for the targets of arrows that lead back.
        for node in nodes:
            arriving = self._arriving[node.id]
            arrows = [
                each for each in arriving if self._may_be_taken(each, decisions, found, calls)
            ]
            is_step = node.agent or node.step
            if is_step and found[node.id] and (arrows or not self._has_incoming(node)):
                self.steps[node.id] = found[node.id]
                self.status[node.id] = self._status(found[node.id])
            elif not is_step and self._is_passed(node, arrows, found, calls):
                self.status[node.id] = PASSED
            else:
                continue
            self.taken.update(arrows)
            if node.shape == "box":
                self.follow(node.id, found[node.id])
        for node in nodes:
            for arrow in filter(_leads_back, self._leaving[node.id]):
                if node.id in self.status and self._went_back(arrow):
                    self.taken.add(arrow)

    def _inside(self, box: str | None) -> Iterator[Node]:
        """The workflow's nodes in `box`, including those grouped in a phase or a team."""
        for node in (each for each in self._chart.nodes.values() if each.box == box):
            yield from self._inside(node.id) if node.shape == "box" and not node.agent else [node]

    def _has_incoming(self, node: Node) -> bool:
        return any(not (each.dotted or _leads_back(each)) for each in self._arriving[node.id])

    def _may_be_taken(
        self,
        arrow: Arrow,
        decisions: set[tuple[str, bool]],
        found: dict[str, list[StepState]],
        calls: list[StepState],
    ) -> bool:
        status = self.status.get(arrow.start)
        if status is None or _leads_back(arrow):
            return False
        if self._chart.nodes[arrow.start].shape != "choice":
            continued = status not in _UNFINISHED and (
                status != "failed" or calls[-1].error is None
            )
            return (
                arrow.dotted or (continued and status != "rejected") or bool(found.get(arrow.end))
            )
        options = self._leaving[arrow.start]
        results = {each: _condition_result(each.label, decisions) for each in options}
        if arrow.label == "otherwise":
            return not any(results.values())
        if (result := results[arrow]) is not None:
            return result
        # An untested rule was not taken. If the choice has no rules, infer from what ran next.
        is_rule = any(each is not None for each in results.values())
        return not is_rule and bool(found.get(arrow.end) or calls[-1].status == "completed")

    def _is_passed(
        self,
        node: Node,
        arrows: list[Arrow],
        found: dict[str, list[StepState]],
        calls: list[StepState],
    ) -> bool:
        if node.shape == "fallback":
            return bool(arrows) or any(found.get(each.end) for each in self._leaving[node.id])
        if not self._leaving[node.id] and node.label == "result":
            return calls[-1].status == "completed"
        sources = [each.start for each in self._arriving[node.id] if not _leads_back(each)]
        busy = any(self.status.get(each) in _UNFINISHED for each in sources)
        return (bool(arrows) or not sources) and not (busy and calls[-1].status == "open")

    def _went_back(self, arrow: Arrow) -> bool:
        later = (each.end for each in self._leaving[arrow.end])
        keys = (step.key for id in later for step in self.steps[id])
        return any(re.search(r"/round-2/|\.revision-", key) for key in keys)

    def _status(self, steps: list[StepState]) -> str:
        statuses = [status_of(step, self._cached.info.status) for step in steps]
        return next((each for each in _DOMINANT_STATUSES if each in statuses), statuses[-1])


def _leads_back(arrow: Arrow) -> bool:
    return int(arrow.end[1:]) <= int(arrow.start[1:])


def _condition_result(label: str, decisions: set[tuple[str, bool]]) -> bool | None:
    """Whether the condition on an arrow held. None if no such condition was tested."""
    negated = re.fullmatch(r"not \((.*)\)", label, re.DOTALL)
    for rule, wanted in (
        (label, True),
        (label.removeprefix("skip if "), True),
        (negated and negated[1], False),
    ):
        if (rule, True) in decisions or (rule, False) in decisions:
            return (rule, wanted) in decisions
    return None


def _own_steps(call: StepState) -> Iterator[StepState]:
    for step in call.children.values():
        if step.status != "new":
            yield step
            yield from _own_steps(step) if step.action == "group" else ()


def _name(step: StepState) -> str:
    return unquote(re.sub(r"(\.round-\d+)?(#\d+)?$", "", step.key.rpartition("/")[2]))


def _steps_of(
    node: Node, own: list[StepState], named: set[str], calls: list[StepState]
) -> list[StepState]:
    """A node's steps, by step name or else by agent (fan-out items, substitutes, delegates)."""
    steps = [each for each in own if each.action in ("agent", "approval", "wait")]
    if node.step and (exact := [each for each in steps if _name(each) == node.step]):
        return exact
    others = [each for each in steps if _name(each) not in named]
    if node.shape == "person":
        reviews = [each for each in others if _name(each).partition("-")[0].endswith(node.agent)]
        return [] if node.step else reviews
    direct = [each for each in others if each.name == node.agent]
    if node.step:  # A substitute's step is named after the step that it replaces: STEP.AGENT.
        return [each for each in direct if not _name(each).endswith(f".{node.agent}")]
    if not node.agent:
        return []
    deep = (step for call in calls for step in call.walk() if step.action == "agent")
    return direct or [step for step in deep if step.name == node.agent and step not in own]
