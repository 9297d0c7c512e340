import asyncio
from secrets import token_hex

import pytest

import covey
from tests.support.servers import Temporal


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture
def settings(postgres, temporal):
    """What `covey.yaml` needs for a new cluster."""
    engine = {"url": temporal.url, "queue": token_hex(4), "drain": 0}
    return {"journal": postgres.new_journal(), "engine": engine}


class Cluster:
    """Workers in this process, each with a runtime of its own, as if on a machine of its own."""

    def __init__(self, settings):
        self.settings, self.runtimes, self.workers = settings, [], {}

    def client(self, *agents, **more):
        usual = self.settings | {"retry": {"initial_delay": 0}}
        self.runtimes.append(covey.Runtime(agents, **usual | more))
        return self.runtimes[-1]

    async def __call__(self, *agents, workers=2, slots=None, **more):
        """Starts workers, whose `ctx.deps` is their number, and returns a client."""
        from covey.cluster import Worker

        for _ in range(workers):
            worker = Worker(self.client(*agents, **more), slots=slots, deps=len(self.workers))
            self.workers[worker] = asyncio.create_task(worker.run())
            await worker.ready.wait()
        return self.client(*agents, **more)


@pytest.fixture
async def cluster(settings):
    yield (made := Cluster(settings))
    for worker in made.workers:
        worker.stop()
    await asyncio.gather(*made.workers.values())
    for runtime in made.runtimes:
        await runtime.aclose()
