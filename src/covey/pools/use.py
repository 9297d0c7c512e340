"""How full the pools are, as the command line, the page and the API show it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from covey.execution.protocols import Agent
from covey.pools.agents import Pool
from covey.pools.shares import PoolShares
from covey.workflows.step import name_of


@dataclass(frozen=True, slots=True)
class PoolUse:
    name: str
    agent: str
    running: int
    waiting: int
    """Tasks that wait for a slot. A batch's rows that have not started are not counted."""
    size: int
    """The current number of slots, between `minimum` and `capacity`."""
    minimum: int
    capacity: int
    processes: int


async def pool_use(agents: Iterable[Agent], shares: PoolShares) -> list[PoolUse]:
    pools = [each for each in agents if isinstance(each, Pool)]
    return [
        PoolUse(
            name=pool.name,
            agent=name_of(pool.spec.agent),
            minimum=pool.spec.minimum,
            capacity=pool.spec.capacity,
            **asdict(await shares.use(pool.name, pool.sizing)),
        )
        for pool in sorted(pools, key=lambda each: each.name)
    ]
