"""`phases`: a pipeline of stages, each of which can be gated by a person."""

from collections.abc import Iterable, Iterator
from typing import Literal, Self

from pydantic import AliasChoices, Field, model_validator

from covey.types.values import Json
from covey.workflows.fan_in import part, run_parts
from covey.workflows.flow import SKIPPED, Flow, review_data
from covey.workflows.running import run_sequence, run_stage
from covey.workflows.spec import Position, Spec, in_sequence
from covey.workflows.step import Assignment, Steps, require_distinct
from covey.workflows.workflow import Workflow


class Phase(Assignment):
    name: str = Field(min_length=1)
    agents: Steps
    parallel: bool = False
    approval: Literal["before", "after", True, False] = Field(
        False, validation_alias=AliasChoices("approval", "requires_approval")
    )
    """Wait for a person `before` or `after` the phase. `true` means `before`."""

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        require_distinct(step.name for step in self.agents)
        return self

    async def execute(self, flow: Flow) -> Json:
        if self.parallel:
            return await run_parts(flow, {step.name: part(step) for step in self.agents})
        return await run_sequence(flow, self.agents)


class PhasesSpec(Spec):
    phases: list[Phase] = Field(min_length=1)

    def positions(self) -> Iterator[Position]:
        before: list[str] = []
        for phase in self.phases:
            yield Position(before, expressions=[*phase.expressions()])
            concurrent = (Position(before, step) for step in phase.agents)
            yield from concurrent if phase.parallel else in_sequence(phase.agents, before)
            before = [*before, *(step.name for step in phase.agents), phase.name]

    def groups(self) -> Iterable[str]:
        return [phase.name for phase in self.phases]

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        require_distinct(self.groups())
        return self


class Phases(Workflow[PhasesSpec]):
    """Runs stages in order, with approval gates, and returns each phase's result by name.

    A phase's result is its last step's, or every step's if the phase is parallel.
    """

    pattern = "phases"
    spec_type = PhasesSpec

    async def execute(self, flow: Flow) -> Json:
        results: dict[str, Json] = {}
        for phase in self.spec.phases:
            gate = f"{phase.name}.gate"
            if phase.approval in (True, "before"):
                task = flow.apply_assignment(phase, flow.task)
                data = review_data(task, results)
                await flow.ctx.approve(f'Start the phase "{phase.name}"?', data=data, name=gate)
            if (result := await run_stage(flow, phase.name, phase.execute, phase)) is not SKIPPED:
                results[phase.name] = result
            if phase.approval == "after":
                question = f'Accept the result of the phase "{phase.name}"?'
                await flow.ctx.approve(question, data=results.get(phase.name), name=gate)
        return results
