"""Draws a workflow, or the agents that an agent may delegate to."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from covey.execution.protocols import Agent
from covey.types.values import as_text
from covey.workflows.chart import Chart, Ends, Shape
from covey.workflows.patterns.conditional import ConditionalSpec
from covey.workflows.patterns.confidence import ConfidenceSpec
from covey.workflows.patterns.fan_out import FanOutSpec
from covey.workflows.patterns.hierarchical import HierarchicalSpec
from covey.workflows.patterns.loop import LoopSpec
from covey.workflows.patterns.parallel import ParallelSpec
from covey.workflows.patterns.phases import PhasesSpec
from covey.workflows.patterns.split import SplitSpec
from covey.workflows.patterns.supervisor.spec import SupervisorSpec
from covey.workflows.spec import MANUAL_REVIEW, Spec
from covey.workflows.step import Step, is_wait, name_of
from covey.workflows.waiting import WaitAction
from covey.workflows.workflow import Workflow

MAX_DEPTH = 30

Find = Callable[[str], Agent | None]


def chart_of(root: Agent, find: Find, teams: Mapping[str, Sequence[str]]) -> Chart:
    """`teams` lists each model agent's delegates. It is drawn only if `root` is not a workflow."""
    chart = _Chart(find)
    if isinstance(root, Workflow):
        chart.drawn.add(id(root))
        ends = _Drawing(chart, root.spec).draw([(chart.node(root.name, "point"), "")])
        chart.join(ends, chart.node("result", "point"))
    else:
        names = dict.fromkeys([root.name, *(name for team in teams.values() for name in team)])
        nodes = {name: chart.agent(root if name == root.name else name) for name in names}
        for name, team in teams.items():
            for member in team:
                chart.join([(nodes[name], "")], nodes[member], dotted=True)
    return chart


class _Chart(Chart):
    def __init__(self, find: Find) -> None:
        super().__init__()
        self.drawn: set[int] = set()
        self._find = find

    def agent(self, reference: Agent | str, step: str = "") -> str:
        """Add a node. A workflow is expanded only the first time, which keeps a cycle finite."""
        agent = self._find(reference) if isinstance(reference, str) else reference
        name = name_of(reference)
        label = name if step in ("", name) else f"{step}: {name}"
        if not isinstance(agent, Workflow):
            shape: Shape = "person" if (reference, agent) == (MANUAL_REVIEW, None) else "agent"
            return self.node(label, shape, agent=name, step=step)
        if id(agent) in self.drawn or len(self.boxes) >= MAX_DEPTH:
            return self.node(label, "workflow", agent=name, step=step)
        self.drawn.add(id(agent))
        with self.box(label, agent=name, step=step) as box:
            _Drawing(self, agent.spec).draw([])
        return box


def _wait_label(step: Step, action: WaitAction) -> str:
    (given,) = step.input
    amount = f"{given}s" if isinstance(given, int | float) else as_text(given)
    if action.key == "wait_for":
        label = f"wait for {action.name}" + f", up to {amount}" * (given is not None)
    else:
        label = f"{action.key.replace('_', ' ')} {amount}"
    is_unnamed = re.fullmatch(rf"{re.escape(action.name)}(_\d+)?", step.name)
    return label if is_unnamed else f"{step.name}: {label}"


class _Drawing:
    """Each method takes the arrows that lead into a part, and returns those that lead out."""

    def __init__(self, chart: _Chart, spec: Spec) -> None:
        self._chart = chart
        self._spec = spec
        self._rules = [(spec.handoff_between(k), k, v) for k, v in spec.handoff_rules.items()]
        self._failure_arrows: dict[str, Ends] = {}

    def draw(self, ends: Ends) -> Ends:
        chart, spec = self._chart, self._spec
        ends = self._pattern(ends)
        if spec.reject_if:
            choice = chart.then(ends, "reject_if", "choice")
            chart.then([(choice, spec.reject_if.text)], "rejected", "point")
            ends = [(choice, "otherwise")]
        self._fallbacks()
        return ends

    def _pattern(self, ends: Ends) -> Ends:
        match spec := self._spec:
            case ParallelSpec():
                return self._parallel(spec, ends)
            case ConditionalSpec():
                return self._conditional(spec, ends)
            case HierarchicalSpec():
                return self._hierarchy(spec, ends)
            case PhasesSpec():
                return self._phases(spec, ends)
            case FanOutSpec():
                return self._fan_out(spec, ends)
            case LoopSpec():
                return self._loop(spec, ends)
            case ConfidenceSpec():
                return self._filter(spec, ends)
            case SplitSpec():
                return self._split(spec, ends)
            case SupervisorSpec():
                return self._supervisor(spec, ends)
            case _:
                return self._steps(spec.steps(), ends)

    def _steps(self, steps: Iterable[Step | None], ends: Ends) -> Ends:
        for step in filter(None, steps):
            ends, skipping = self._handoffs(step, ends)
            if is_wait(step.agent):
                node = self._chart.node(_wait_label(step, step.agent), "point", step=step.name)
            else:
                node = self._chart.agent(step.agent, step.name)
            ends = [*self._chart.join(ends, node), *skipping]
        return ends

    def _handoffs(self, step: Step, ends: Ends) -> tuple[Ends, Ends]:
        skipping: Ends = []
        for pair, rule_name, rule in self._rules:
            if not (pair and pair[1] == step.name and pair[0] in self._before(step)):
                continue
            choice = self._chart.then(ends, rule_name, "choice")
            fallback_labels = [rule.fallback_if.text] if rule.fallback_if else []
            fallback_labels += [f"not ({rule.proceed_if.text})"] if rule.proceed_if else []
            for label in fallback_labels:
                self._failure_arrows.setdefault("agent_error", []).append((choice, label))
            skipping += [(choice, f"skip if {rule.skip_if.text}")] if rule.skip_if else []
            ends = [(choice, rule.proceed_if.text if rule.proceed_if else "otherwise")]
        return ends, skipping

    def _before(self, step: Step) -> Sequence[str]:
        return next(each.before for each in self._spec.positions() if each.step is step)

    def _side_by_side(self, steps: Iterable[Step], ends: Ends) -> Ends:
        return [end for step in steps for end in self._steps([step], ends)]

    def _fan_in(self, ends: Ends, strategy: Any) -> Ends:
        label = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", "reduce")
        return [(self._chart.then(ends, label, "point"), "")]

    def _parallel(self, spec: ParallelSpec, ends: Ends) -> Ends:
        fork, ends = self._chart.then(ends, "parallel", "point"), []
        for name, branch in spec.branches.items():
            ends += self._steps(branch.agents, [(fork, name)])
        return self._steps([spec.aggregator], self._fan_in(ends, spec.merge_strategy))

    def _conditional(self, spec: ConditionalSpec, ends: Ends) -> Ends:
        choice, ends = self._chart.then(self._steps([spec.initial], ends), "route", "choice"), []
        for route in spec.routing_rules:
            ends += self._steps(route.agents, [(choice, route.condition.text)])
        if spec.default is not None:
            ends += self._steps(spec.default, [(choice, "otherwise")])
        return ends

    def _hierarchy(self, spec: HierarchicalSpec, ends: Ends) -> Ends:
        chart, leads = self._chart, []
        ends = self._steps([spec.supervisor], ends)
        for name, team in spec.teams.items():
            with chart.box(name):
                leads.append(lead := chart.agent(team.lead))
                for member in team.members:
                    chart.join([(lead, "")], chart.agent(member), dotted=True)
            chart.join(ends, lead, dotted=True)
        if spec.escalation_path:
            supervisor = ends[0][0]
            from_leads = [(lead, "escalate") for lead in leads]
            below = self._escalation(from_leads, spec.below_supervisor())
            chart.join(below, supervisor, dotted=True)
            self._escalation([(supervisor, "escalate")], spec.escalation_levels())
        return ends

    def _escalation(self, ends: Ends, levels: Iterable[Agent | str]) -> Ends:
        for level in levels:
            self._chart.join(ends, node := self._chart.agent(level), dotted=True)
            ends = [(node, "escalate")]
        return ends

    def _approval(self, ends: Ends, question: str, step: str) -> Ends:
        return [(self._chart.then(ends, question, "person", step=step), "approved")]

    def _phases(self, spec: PhasesSpec, ends: Ends) -> Ends:
        for phase in spec.phases:
            gate = f"{phase.name}.gate"
            if phase.approval in (True, "before"):
                ends = self._approval(ends, f"start {phase.name}?", gate)
            with self._chart.box(phase.name):
                ends = (self._side_by_side if phase.parallel else self._steps)(phase.agents, ends)
            if phase.approval == "after":
                ends = self._approval(ends, f"accept {phase.name}?", gate)
        return ends

    def _fan_out(self, spec: FanOutSpec, ends: Ends) -> Ends:
        fork = self._chart.then(ends, f"fan out, {spec.concurrency} at a time", "point")
        if spec.items:
            ends = self._steps([spec.agent], [(fork, f"each of {spec.items.text}")])
        else:
            ends = self._side_by_side(spec.agents, [(fork, "")])
        return self._fan_in(ends, spec.fan_in)

    def _loop(self, spec: LoopSpec, ends: Ends) -> Ends:
        rounds = f"{spec.max_rounds} round{'s' * (spec.max_rounds > 1)}"
        start = self._chart.then(ends, f"up to {rounds}" if spec.until else rounds, "point")
        choice = self._chart.then(self._steps(spec.agents, [(start, "")]), "done?", "choice")
        self._chart.join([(choice, "again")], start)
        return [(choice, spec.until.text if spec.until else "after the last round")]

    def _filter(self, spec: ConfidenceSpec, ends: Ends) -> Ends:
        chart = self._chart
        start = [(chart.then(ends, spec.findings.text if spec.findings else "find", "point"), "")]
        ends = self._side_by_side(spec.agents, start) or start
        choice = chart.then(ends, f"{spec.aggregation} confidence", "choice")
        ends = [(choice, f">= {spec.threshold:g}")]
        if spec.rescorer:
            ends += self._steps([spec.rescorer], [(choice, f"< {spec.threshold:g}")])
        return ends

    def _split(self, spec: SplitSpec, ends: Ends) -> Ends:
        label = f"split by {spec.key.text}" if spec.key else "split"
        choice, ends = self._chart.then(ends, label, "choice"), []
        total = sum(variant.weight for variant in spec.variants)
        for variant in spec.variants:
            ends += self._steps([variant], [(choice, f"{100 * variant.weight / total:.3g}%")])
        return ends

    def _supervisor(self, spec: SupervisorSpec, ends: Ends) -> Ends:
        chart = self._chart
        ends = chart.join(ends, chart.agent(spec.planner))
        if spec.approval:
            ends = self._approval(ends, "carry out the plan?", "plan.gate")
        start = chart.then(ends, "each subtask", "point")
        ends = []
        for worker in spec.workers:
            ends += chart.join([(start, "")], chart.agent(worker))
        chart.join(ends, critic := chart.agent(spec.critic))
        if spec.max_revisions:
            chart.join([(critic, f"revise, at most {spec.max_revisions}")], start)
        return chart.join([(critic, "")], chart.agent(spec.reviewer))

    def _fallbacks(self) -> None:
        chart, spec = self._chart, self._spec
        fallbacks: dict[str, tuple[Agent | str, Ends]] = {}
        for kind, fallback in spec.fallback:
            if fallback != "fail" or kind in self._failure_arrows:
                node = chart.node(kind, "fallback")
                chart.join(self._failure_arrows.get(kind, []), node, dotted=True)
                fallbacks.setdefault(name_of(fallback), (fallback, []))[1].append((node, ""))
        for fallback, ends in fallbacks.values():
            if fallback == "escalate":
                self._escalation(ends, spec.levels_with_review())
            elif fallback in ("fail", "skip_agent"):
                chart.join(ends, chart.node(str(fallback), "point"), dotted=True)
            else:
                chart.join(ends, chart.agent(fallback), dotted=True)
