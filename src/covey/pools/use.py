"""How full the pools are, as the command line, the page and the API show it."""

from collections.abc import Iterable
from dataclasses import dataclass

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
    found = []
    for pool in [each for each in agents if isinstance(each, Pool)]:
        use, spec = await shares.use(pool.name, pool.sizing), pool.spec
        slots = (use.running, use.waiting, use.size, spec.minimum, spec.capacity)
        found.append(PoolUse(pool.name, name_of(spec.agent), *slots, use.processes))
    return sorted(found, key=lambda each: each.name)
