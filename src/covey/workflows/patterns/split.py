"""`split`: divides runs among weighted variants. The same key always gets the same variant."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from covey.types.values import Json, as_text, digest
from covey.workflows.expression import Condition
from covey.workflows.flow import Flow
from covey.workflows.running import run_step
from covey.workflows.spec import DistinctStepsSpec, Position
from covey.workflows.step import Step
from covey.workflows.workflow import Workflow

Weight = Annotated[float, Field(ge=0, strict=True)]


class Variant(Step):
    weight: Weight = 1


class SplitSpec(DistinctStepsSpec):
    variants: list[Variant] = Field(min_length=1)
    """The steps to choose among, each with a `weight`. `{name: weight}` is a short form."""
    key: Condition | None = None
    """An expression whose value picks the variant. Default: the run's user, or else its id."""

    def positions(self) -> Iterator[Position]:
        yield Position((), expressions=[self.key] if self.key else [])
        yield from (Position((), variant) for variant in self.variants)

    @field_validator(
        "variants", mode="before", json_schema_input_type=list[Variant] | dict[str, Weight]
    )
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [{"agent": agent, "weight": weight} for agent, weight in value.items()]
        return value

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not any(variant.weight for variant in self.variants):
            raise ValueError("at least one variant needs a weight above 0")
        return self


class Split(Workflow[SplitSpec]):
    """Runs one of several variants, chosen by weight, and returns that variant's result."""

    pattern = "split"
    spec_type = SplitSpec

    async def execute(self, flow: Flow) -> Json:
        spec, ctx = self.spec, flow.ctx
        started = flow.frame.run.state.started
        default_key = ctx.user or started.forked_from or ctx.run
        key = as_text(spec.key.value(flow.namespace())) if spec.key else default_key

        def score(variant: Variant) -> float:
            # Rendezvous hashing: when a weight changes, only keys to or from that variant move.
            draw = (int(digest([self.name, variant.name, key], 6), 16) + 0.5) / 2**48
            return variant.weight / -math.log(draw)

        chosen = max(spec.variants, key=score)
        rule = ", ".join(f"{variant.name}: {variant.weight:g}" for variant in spec.variants)
        flow.record_decision("split", rule, chosen.name, {"key": key})
        return await run_step(flow, chosen)
