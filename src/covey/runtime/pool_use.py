"""How full the pools are, as the command line, the page and the API show it."""

from dataclasses import dataclass

from covey.runtime.config import RuntimeConfig
from covey.workflows.pools import Pool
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


async def pool_use(config: RuntimeConfig) -> list[PoolUse]:
    found = []
    for pool in [each for each in config.registry.agents.values() if isinstance(each, Pool)]:
        use, spec = await config.store.pools.use(pool.name, pool.sizing), pool.spec
        slots = (use.running, use.waiting, use.size, spec.minimum, spec.capacity)
        found.append(PoolUse(pool.name, name_of(spec.agent), *slots, use.processes))
    return sorted(found, key=lambda each: each.name)
