"""`conditional`: an initial step, and then the first route whose condition holds."""

from collections.abc import Iterable, Iterator
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from covey.types.errors import CoveyError
from covey.types.schema import Options
from covey.types.values import Json
from covey.workflows.expression import Condition
from covey.workflows.flow import SKIPPED, Flow
from covey.workflows.running import run_sequence, run_step
from covey.workflows.spec import Position, Spec, in_sequence
from covey.workflows.step import Step, Steps, require_distinct
from covey.workflows.workflow import Workflow


class Route(Options):
    condition: Condition
    agents: Steps


class ConditionalSpec(Spec):
    initial: Step | None = None
    routing_rules: list[Route] = Field(min_length=1)
    default: list[Step] | None = Field(
        None, validation_alias=AliasChoices("default", "default_path")
    )
    """The steps for when no rule holds, which is otherwise an error. The list may be empty."""

    def positions(self) -> Iterator[Position]:
        start = [self.initial] if self.initial else []
        before = [step.name for step in start]
        yield from in_sequence(start)
        for route in self.routing_rules:
            yield Position(before, expressions=[route.condition])
            yield from in_sequence(route.agents, before)
        yield from in_sequence(self.default or (), before)

    def final_steps(self) -> Iterable[Step]:
        routes = (*(route.agents for route in self.routing_rules), self.default or [])
        return [step for steps in routes for step in (steps if self.result else steps[-1:])]

    def initial_step(self) -> str | None:
        return self.initial.name if self.initial else None

    @model_validator(mode="after")
    def _check_distinct_on_each_route(self) -> Self:
        for steps in (*(route.agents for route in self.routing_rules), self.default or []):
            require_distinct(step.name for step in (self.initial, *steps) if step)
        return self


class Conditional(Workflow[ConditionalSpec]):
    """Runs the first route whose condition holds, and returns its last step's result."""

    pattern = "conditional"
    spec_type = ConditionalSpec

    async def execute(self, flow: Flow) -> Json:
        first = await run_step(flow, self.spec.initial) if self.spec.initial else SKIPPED
        last = await run_sequence(flow, self._route(flow))
        return first if last is SKIPPED else last

    def _route(self, flow: Flow) -> list[Step]:
        for number, route in enumerate(self.spec.routing_rules, 1):
            names = ", ".join(step.name for step in route.agents)
            if flow.holds(route.condition, f"route {number} ({names})"):
                return route.agents
        if self.spec.default is None:
            message = f'no routing rule of "{self.name}" holds, and it has no default'
            raise CoveyError(message, kind="no_route")
        return self.spec.default
