"""`parallel`: branches that run concurrently, and an aggregator after them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from covey.types.schema import one_or_more
from covey.types.values import Json
from covey.workflows.fan_in import WITH_ONE_WINNER, Strategy, run_parts
from covey.workflows.flow import Flow
from covey.workflows.running import run_sequence, run_stage, run_step
from covey.workflows.spec import DistinctStepsSpec, Position, in_sequence
from covey.workflows.step import Assignment, Step, Steps, require_distinct
from covey.workflows.workflow import Workflow


class Branch(Assignment):
    """A list of steps, or one name or workflow, is short for `{agents: [...]}`."""

    agents: Steps

    @model_validator(mode="wrap")
    @classmethod
    def _expand_short_form(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        is_workflow = isinstance(value, Mapping) and "pattern" in value
        if is_workflow or not isinstance(value, Mapping | cls):
            value = {"agents": [value] if is_workflow else one_or_more(value)}
        return validate(value)

    async def execute(self, flow: Flow) -> Json:
        return await run_sequence(flow, self.agents)


class ParallelSpec(DistinctStepsSpec):
    branches: dict[str, Branch] = Field(min_length=1)
    aggregator: Step | None = None
    merge_strategy: Strategy = Field(
        "all_complete", validation_alias=AliasChoices("merge_strategy", "fan_in")
    )
    continue_on_error: bool = False

    def positions(self) -> Iterator[Position]:
        for branch in self.branches.values():
            yield Position((), expressions=[*branch.expressions()])
            yield from in_sequence(branch.agents)
        if self.aggregator:
            steps = [step.name for branch in self.branches.values() for step in branch.agents]
            yield Position([*steps, *self.branches, "merged"], self.aggregator)

    def groups(self) -> Iterable[str]:
        return self.branches

    def competing_steps(self) -> Iterable[Step]:
        steps = [step for branch in self.branches.values() for step in branch.agents]
        return steps if self.merge_strategy in WITH_ONE_WINNER else ()

    def initial_step(self) -> None:
        return None

    @model_validator(mode="after")
    def _check_branch_names(self) -> Self:
        names = [name for name, branch in self.branches.items() if branch.agents[-1].name != name]
        require_distinct([*names, *(step.name for step in self.steps())])
        return self


class Parallel(Workflow[ParallelSpec]):
    """Runs branches together. Returns the aggregator's result, or each branch's by name."""

    pattern = "parallel"
    spec_type = ParallelSpec

    async def execute(self, flow: Flow) -> Json:
        spec = self.spec
        parts = {
            name: partial(run_stage, name=name, body=branch.execute, assignment=branch)
            for name, branch in spec.branches.items()
        }
        merged = await run_parts(
            flow, parts, spec.merge_strategy, continue_on_error=spec.continue_on_error
        )
        if spec.aggregator is None:
            return merged
        if spec.merge_strategy not in ("all_complete", "merge"):
            flow.keep("merged", merged)
        return await run_step(flow, spec.aggregator)
