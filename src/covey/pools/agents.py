"""A pool limits how many tasks an agent runs at once. A strategy routes tasks to pools."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import accumulate
from typing import Annotated, Any, Self, cast

from pydantic import Field, PlainValidator, model_validator

from covey.execution.context import Context, frame_of
from covey.execution.protocols import Services, Traits, traits_of
from covey.pools.slots import WEIGHTS, Priority, Scaling, Sizing
from covey.types.errors import ConfigError, CoveyError, unknown
from covey.types.limits import Budget, Count
from covey.types.schema import Options, invalid
from covey.types.task import Task
from covey.types.values import Json, clip, digest, plain
from covey.workflows.step import AgentRef, name_of

PRIORITY = "priority"
"""The run label that sets the priority of the run's tasks."""
DEFAULT_WINDOW = 1000


class PoolSpec(Options):
    agent: AgentRef
    capacity: Count
    """The most tasks at once, in all the processes that share the journal."""
    minimum: Count = 1
    """The fewest slots that the pool shrinks to."""
    scaling: Scaling = Field(default_factory=Scaling)
    """When the pool grows and shrinks."""
    description: str = ""

    @model_validator(mode="after")
    def _minimum_within_capacity(self) -> Self:
        if self.minimum > self.capacity:
            raise invalid([(("minimum",), f"should be at most the capacity, {self.capacity}")])
        return self


class Pool:
    """An agent that passes its task to `agent`, once one of the pool's slots is free."""

    def __init__(self, name: str, /, **keys: Any) -> None:
        self.name = _require_name(self, name)
        self.spec = spec = PoolSpec.of(keys, f'pool "{name}"')
        self.description = spec.description or f"A pool of {name_of(spec.agent)}."
        self.sizing = Sizing(spec.minimum, spec.capacity, spec.scaling)
        self.traits = Traits(kind="pool", typed=traits_of(spec.agent).typed, members=[spec.agent])

    async def run(self, task: Task, ctx: Context) -> Json:
        label = cast("Priority", ctx.labels.get(PRIORITY))
        result = await self.serve(task, ctx, label if label in WEIGHTS else "normal")
        # A typed result is passed on as it was recorded, since the caller validates it again.
        served = frame_of(ctx).state.latest_child
        return plain(served.value) if served and self.traits.typed else result

    async def serve(
        self, task: Task, ctx: Context, priority: Priority, budget: Budget | None = None
    ) -> Json:
        """Run the task in a slot. The step is named after the pool, which records the routing."""
        frame = frame_of(ctx)
        if frame.parent and (shared := frame.parent.scope.shared_task):
            frame.scope = replace(frame.scope, shared_task=shared)
        outer, limiters = frame.scope, frame.run.pool_limiters
        try:
            # A task that already holds a slot in this pool would deadlock waiting for another.
            if limiters and all(slot.pool != self.name for slot in outer.pool_slots):
                frame.pool_slot = limiters.slot(self.name, self.sizing, priority)
                frame.scope = replace(outer, pool_slots=(*outer.pool_slots, frame.pool_slot))
                await frame.run.journal_call(frame.pool_slot.acquire())
            outcome = await ctx.call(
                self.spec.agent,
                task.prompt,
                input=task.input,
                files=task.files,
                context=task.context,
                history=task.history,
                for_user=True,
                name=self.name,
                budget=budget,
            )
        finally:
            if frame.pool_slot:
                frame.pool_slot.release()
            frame.pool_slot, frame.scope = None, outer
        return plain(outcome.result)

    def __repr__(self) -> str:
        return f"<Pool {self.name}>"


def _check_pool(given: Any) -> Pool | str:
    if not isinstance(given, Pool | str):
        raise ValueError("should be the name of a pool")
    return given


class Route(Options):
    pool: Annotated[Any, PlainValidator(_check_pool, json_schema_input_type=str)]
    """The name of the pool."""
    priority: Priority | None = None
    """The priority of this route's tasks. By default, those that no other route names."""
    weight: Count = 1
    """The route's share of the tasks, relative to other routes of the same priority."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: Any) -> Any:
        return {"pool": given} if isinstance(given, Pool | str) else given


class StrategySpec(Options):
    routes: Annotated[list[Route], Field(min_length=1)]
    """Which pool takes which tasks. A route may be just a pool's name."""
    budget: Budget = Field(default_factory=Budget)
    """Caps on one task, or on all the tasks of a batch."""
    shares: dict[str, Annotated[Decimal, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """By pool, the largest fraction of the budget that the pool may use."""
    priority_key: str = PRIORITY
    """The key of a task's input that holds its priority."""
    window: Count = DEFAULT_WINDOW
    """How many of a batch's tasks are read ahead, and so can overtake one another."""
    description: str = ""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        names = {name_of(route.pool) for route in self.routes}
        if wrong := [name for name in self.shares if name not in names]:
            raise invalid([(("shares", name), unknown("pool", name, names)) for name in wrong])
        return self


class Strategy:
    """An agent that sends each task to one of its pools, by the task's priority."""

    def __init__(self, name: str, /, **keys: Any) -> None:
        self.name = _require_name(self, name)
        self.spec = spec = StrategySpec.of(keys, f'strategy "{name}"')
        self._pools = {name_of(route.pool): route.pool for route in spec.routes}
        self.description = spec.description or f"Shares tasks among {', '.join(self._pools)}."
        self.traits = Traits(kind="strategy", budget=spec.budget, members=[*self._pools.values()])

    def pools(self, services: Services) -> dict[str, Pool]:
        found = {name: services.agent(pool) for name, pool in self._pools.items()}
        if wrong := [name for name, pool in found.items() if not isinstance(pool, Pool)]:
            raise ConfigError(f'strategy "{self.name}": "{wrong[0]}" is an agent, but not a pool')
        return cast("dict[str, Pool]", found)

    def place(self, input: Json, labels: Mapping[str, str], key: str) -> tuple[str, Priority]:
        """A task's pool and priority. A hash of `key` chooses among the matching routes."""
        own = input.get(self.spec.priority_key) if isinstance(input, dict) else None
        written = labels.get(PRIORITY, "normal") if own in (None, "") else own
        priority = cast("Priority", str(written).strip().lower())
        if priority not in WEIGHTS:
            raise CoveyError(unknown("priority", clip(str(written), 50), WEIGHTS), kind="input")
        routes = [route for route in self.spec.routes if route.priority == priority]
        routes = routes or [route for route in self.spec.routes if route.priority is None]
        if not routes:
            raise CoveyError(
                f'"{self.name}" has no route for the priority "{priority}". Add one, or a route '
                "without a priority.",
                kind="input",
            )
        bounds = [*accumulate(route.weight for route in routes)]
        draw = int(digest(key), 16) % bounds[-1]
        return name_of(routes[bisect_right(bounds, draw)].pool), priority

    def share(self, pool: str, budget: Budget) -> Budget | None:
        if not (budget and (part := self.spec.shares.get(pool))):
            return None
        usd, tokens = budget.usd, budget.tokens
        return Budget(usd=usd and usd * part, tokens=tokens and int(tokens * part))

    async def run(self, task: Task, ctx: Context) -> Json:
        frame = frame_of(ctx)
        pools = self.pools(frame.run.services)
        pool, priority = self.place(task.input, ctx.labels, ctx.key)
        if isinstance(task.input, dict) and (key := self.spec.priority_key) in task.input:
            frame.scope = replace(frame.scope, shared_task=Task(input={key: task.input[key]}))
        pool = next((name for name in frame.state.children if name in pools), pool)
        return await pools[pool].serve(task, ctx, priority, self.share(pool, self.spec.budget))

    def __repr__(self) -> str:
        return f"<Strategy {self.name}>"


def _require_name(agent: object, name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"a {type(agent).__name__} needs a name as its first argument")
    return name
