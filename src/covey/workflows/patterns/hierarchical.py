"""`hierarchical`: a supervisor delegates to team leads, and each lead to its own members."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from covey.execution.context import Context, frame_of
from covey.execution.protocols import Agent, Validator
from covey.types.errors import CoveyError, Failure, Rejected
from covey.types.outcome import Outcome, status_of
from covey.types.schema import Options
from covey.types.task import Task
from covey.types.values import Json, digest, plain
from covey.workflows.fallbacks import StepFailure, escalate
from covey.workflows.flow import SKIPPED, Flow
from covey.workflows.running import run_step
from covey.workflows.spec import Position, Spec
from covey.workflows.step import AgentRef, Step, name_of
from covey.workflows.validation import ValidationOutcome, validator_of
from covey.workflows.workflow import Workflow

SUPERVISOR = "supervisor"


class Team(Options):
    lead: AgentRef
    members: list[AgentRef] = Field(default_factory=list)


class HierarchicalSpec(Spec):
    supervisor: Step
    teams: dict[str, Team] = Field(min_length=1)

    def positions(self) -> Iterator[Position]:
        yield Position((), self.supervisor)

    def other_agents(self) -> Iterable[Agent | str]:
        everyone = [each for team in self.teams.values() for each in (team.lead, *team.members)]
        return [*everyone, *self.below_supervisor()]

    def _supervisor_level(self) -> int | None:
        for index, level in enumerate(self.escalation_path):
            if name_of(level) in (SUPERVISOR, name_of(self.supervisor.agent)):
                return index
        return None

    def below_supervisor(self) -> Sequence[Agent | str]:
        """The escalation levels that get a lead's failure before the supervisor does."""
        return self.escalation_path[: self._supervisor_level()]

    def escalation_levels(self) -> Sequence[Agent | str]:
        level = self._supervisor_level()
        return self.escalation_path if level is None else self.escalation_path[level + 1 :]

    def validates_results(self) -> bool:
        return self.handoff_validation or bool(self.escalation_path)

    def max_attempts(self) -> int:
        return super().max_attempts() if self.handoff_validation else 1

    def fallback_for(self, step: str, failure_kind: str) -> Agent | str:
        unset = failure_kind not in self.fallback.model_fields_set
        if unset and step == self.supervisor.name and self.escalation_levels():
            return "escalate"
        return super().fallback_for(step, failure_kind)

    @model_validator(mode="after")
    def _check_one_role_each(self) -> Self:
        leaders = [name_of(self.supervisor.agent), *(name_of(t.lead) for t in self.teams.values())]
        members = {name_of(each) for team in self.teams.values() for each in team.members}
        levels = {name_of(level) for level in self.below_supervisor()}
        for name in leaders:
            if leaders.count(name) > 1 or name in members or name in levels:
                raise ValueError(f'"{name}" has two roles. Use another agent for one role.')
        return self


class Hierarchical(Workflow[HierarchicalSpec]):
    """Gives the task to a supervisor, who delegates to teams. Returns the supervisor's result."""

    pattern = "hierarchical"
    spec_type = HierarchicalSpec

    async def execute(self, flow: Flow) -> Json:
        flow.frame.scope = replace(flow.frame.scope, hierarchy=_Roles(self.spec))
        return await run_step(flow, self.spec.supervisor)


class _Roles:
    """A member's failure goes to its lead. A lead's failure escalates up to the supervisor."""

    def __init__(self, spec: HierarchicalSpec) -> None:
        self._spec = spec
        self._leads = _by_name(team.lead for team in spec.teams.values())
        self._teams: dict[str, Mapping[str, Agent | str]] = {
            name_of(member): {} for team in spec.teams.values() for member in team.members
        }
        self._teams |= {name_of(team.lead): _by_name(team.members) for team in spec.teams.values()}
        self._teams[name_of(spec.supervisor.agent)] = self._leads

    def team_of(self, agent: str) -> Mapping[str, Agent | str] | None:
        return self._teams.get(agent)

    @property
    def validator(self) -> Validator | None:
        return validator_of(self._spec) if self._spec.validates_results() else None

    async def review(self, ctx: Context, agent: str, task: Task, outcome: Outcome) -> Outcome:
        spec, validator = self._spec, self.validator
        if outcome.status == "rejected" or not validator:
            return outcome
        result = plain(outcome.result)
        invalid = ValidationOutcome.of_failed_call(frame_of(ctx), outcome.step)
        failure = invalid.failure if invalid else outcome.error or validator(result)
        if failure is None:
            return outcome
        flow = Flow(spec, task, ctx)
        error = CoveyError(failure.message, kind=failure.kind, partial=result)
        step_failure = replace(
            StepFailure.of(agent, error),
            result=SKIPPED if outcome.error and not invalid else result,
            unmerged=invalid.unmerged if invalid else None,
            suffix=f"-{digest([task.to_json(), failure.message, result], 4)}",
        )
        try:
            levels = spec.below_supervisor() if agent in self._leads else ()
            if (recovered := await escalate(flow, step_failure, task, levels)) is not SKIPPED:
                return replace(outcome, status="completed", result=recovered, error=None)
        except CoveyError as last_error:
            failure = Failure.of(last_error)
            if isinstance(last_error, Rejected):
                return replace(outcome, status=status_of(failure), result=result, error=failure)
        flow.detour(agent, "escalated", failure.message, ctx.agent)
        return replace(outcome, status="failed", result=result, error=failure)


def _by_name(agents: Iterable[Agent | str]) -> dict[str, Agent | str]:
    return {name_of(agent): agent for agent in agents}
