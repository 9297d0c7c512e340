import covey
from covey import aps
from covey.adapters import Adapter
from tests.adapters.support import snippet

WHY = "I need to read reports/q3.csv in order to answer the question about last quarter's sales"


class Asking(Adapter):
    async def run(self, target, job):
        await job.ctx.request_access("FILE_SYSTEM", WHY, "read")
        return "granted"


async def test_a_verified_chain_sets_a_foreign_agents_trust(runtime):
    root = aps.key_pair()
    link = {"delegator": "root", "delegatee": "worker", "scope": ["file:read"]}
    chain = aps.sign(link | {"current_depth": 1, "max_depth": 3}, root.private)
    guardian = {
        "resources": {"FILE_SYSTEM": {"risk": 0.1}},
        "default_trust": 0,
        "aps": {"keys": {"root": root.public}, "roots": ["root"]},
    }
    worker = covey.adapt("worker", adapter="asking")
    made = runtime(worker, adapters={"asking": Asking}, guardian=guardian)

    before = await made.run("worker")
    await made.trust(chain)
    after = await made.run("worker")

    assert before.status == "rejected"
    assert "trust" in before.error.message
    assert after.result == "granted"


def test_the_manuals_snippet():
    exec(snippet("APS"), names := {})

    assert names["chain"][0]["delegatee"] == "search"
