"""`sequential`: steps in order, each given the results of the steps before it."""

from collections.abc import Iterator

from covey.types.values import Json
from covey.workflows.flow import Flow
from covey.workflows.spec import Moment, Ordered, in_order
from covey.workflows.step import Steps
from covey.workflows.workflow import Workflow


class SequentialSpec(Ordered):
    agents: Steps

    def moments(self) -> Iterator[Moment]:
        return in_order(self.agents)


class Sequential(Workflow[SequentialSpec]):
    pattern = "sequential"
    spec_type = SequentialSpec

    async def execute(self, flow: Flow) -> Json:
        return await flow.sequence(self.spec.agents)
