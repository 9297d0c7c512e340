"""`fan_out`: listed steps, or one step for each item of a list, a few at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from covey.types.limits import Count
from covey.types.schema import invalid
from covey.types.values import Json, as_text, clip
from covey.workflows.expression import Condition, ConditionError
from covey.workflows.fan_in import WITH_ONE_WINNER, Strategy, part, run_parts, without_item_source
from covey.workflows.flow import Flow
from covey.workflows.spec import DistinctStepsSpec, Position
from covey.workflows.step import Step
from covey.workflows.workflow import Workflow

_PER_ITEM = ("item", "index")


class FanOutSpec(DistinctStepsSpec):
    agents: list[Step] = Field(
        default_factory=list, validation_alias=AliasChoices("agents", "steps")
    )
    items: Condition | None = None
    agent: Step | None = None
    """The step that runs for each of `items`, with the item as its input."""
    tag: Condition | None = None
    """An item's name. Default: item-1, item-2 and so on."""
    concurrency: Count = 10
    spread: bool = True
    """On a cluster, each part is a child run, which any worker can execute."""
    continue_on_error: bool = False
    fan_in: Strategy = Field("merge", validation_alias=AliasChoices("fan_in", "merge_strategy"))

    def positions(self) -> Iterator[Position]:
        yield from (Position((), step) for step in self.agents)
        if self.items and self.agent:
            yield Position((), expressions=[self.items])
            yield Position((), self.agent, [self.tag] if self.tag else [], _PER_ITEM)

    def competing_steps(self) -> Iterable[Step]:
        return self.steps() if self.fan_in in WITH_ONE_WINNER else ()

    def initial_step(self) -> None:
        return None

    @model_validator(mode="after")
    def _check_agents_or_items(self) -> Self:
        item_keys = (self.items, self.agent, self.tag)
        if any(item_keys) if self.agents else not (self.items and self.agent):
            raise ValueError("give either agents, or both items and agent")
        if self.items and self.result:
            raise invalid([(("result",), "cannot name one of the items. Use fan_in.")])
        return self


class FanOut(Workflow[FanOutSpec]):
    """Runs many steps, a few at a time, and combines their results with `fan_in`."""

    pattern = "fan_out"
    spec_type = FanOutSpec

    async def execute(self, flow: Flow) -> Json:
        spec = self.spec
        flow.frame.scope = replace(flow.frame.scope, distributes=spec.spread)
        parts = {step.name: part(step) for step in spec.agents}
        if spec.agent and spec.items:
            step = without_item_source(flow, spec.agent, spec.items)
            parts = {tag: part(step, tag, **extras) for tag, extras in self._items(flow)}
        return await run_parts(
            flow,
            parts,
            spec.fan_in,
            concurrency=spec.concurrency,
            continue_on_error=spec.continue_on_error,
        )

    def _items(self, flow: Flow) -> Iterator[tuple[str, dict[str, Json]]]:
        spec = self.spec
        assert spec.items is not None
        if not isinstance(items := spec.items.value(flow.namespace()), list):
            shown = clip(as_text(items), 60)
            raise ConditionError(f'items: "{spec.items.text}" should be a list, and is {shown}')
        seen = set()
        for index, item in enumerate(items, 1):
            extras = {"item": item, "index": index}
            tag = as_text(spec.tag.value(flow.namespace(**extras))) if spec.tag else f"item-{index}"
            if tag in seen:
                raise ConditionError(f'tag: two items are both tagged "{tag}"')
            seen.add(tag)
            yield tag, extras
