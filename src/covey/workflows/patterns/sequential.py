"""`sequential`: steps in order, each given the results of the steps before it."""

from collections.abc import Iterable, Iterator

from covey.types.values import Json
from covey.workflows.flow import Flow
from covey.workflows.running import run_sequence
from covey.workflows.spec import DistinctStepsSpec, Position, in_sequence
from covey.workflows.step import Step, Steps
from covey.workflows.workflow import Workflow


class SequentialSpec(DistinctStepsSpec):
    agents: Steps

    def positions(self) -> Iterator[Position]:
        return in_sequence(self.agents)

    def final_steps(self) -> Iterable[Step]:
        return self.agents if self.result else self.agents[-1:]


class Sequential(Workflow[SequentialSpec]):
    """Runs steps in order, and returns the last step's result."""

    pattern = "sequential"
    spec_type = SequentialSpec

    async def execute(self, flow: Flow) -> Json:
        return await run_sequence(flow, self.spec.agents)
