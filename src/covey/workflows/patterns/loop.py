"""`loop`: rounds of steps, such as draft and critique, until a condition holds."""

from collections.abc import Iterator
from functools import partial

from covey.types.errors import Rejected
from covey.types.limits import Count
from covey.types.values import Json
from covey.workflows.expression import Condition
from covey.workflows.flow import Flow
from covey.workflows.running import run_sequence
from covey.workflows.spec import DistinctStepsSpec, Position
from covey.workflows.step import Steps
from covey.workflows.workflow import Workflow


class LoopSpec(DistinctStepsSpec):
    agents: Steps
    until: Condition | None = None
    """The condition that ends the loop, checked after each round. By default, all rounds run."""
    max_rounds: Count = 3

    def positions(self) -> Iterator[Position]:
        # From the second round on, every step has a result.
        names = [step.name for step in self.agents]
        yield from (Position(names, step, extras=["round"]) for step in self.agents)
        yield Position(names, expressions=[self.until] if self.until else [], extras=["round"])


class Loop(Workflow[LoopSpec]):
    """Repeats steps until a condition holds, and returns the last step's result."""

    pattern = "loop"
    spec_type = LoopSpec

    async def execute(self, flow: Flow) -> Json:
        spec = self.spec
        body = partial(run_sequence, steps=spec.agents)
        for round in range(1, spec.max_rounds + 1):
            name = f"round-{round}"
            result = await flow.group(name, body, flow.task, round=round)
            if spec.until and flow.holds(spec.until, f"until, after {name}", round=round):
                return result
        if spec.until is None:
            return result
        draft = flow.own.get(spec.result or spec.agents[0].name)
        raise Rejected(
            f'"{spec.until.text}" still does not hold after {spec.max_rounds} rounds (max_rounds)',
            partial=draft,
        )
