"""Changes to a blackboard from outside any run are audited."""

import pytest

from tests.server.support import bearer
from tests.support.servers import sql

pytestmark = pytest.mark.both_stores


async def test_each_change_is_listed_with_its_token_and_refusals_are_not(serve):
    served = await serve()
    await served.call("PUT", "/blackboards/b/entry", {"value": 1}, key="k", headers=bearer("run"))
    await served.call("PUT", "/blackboards/b/entry", {"value": 2, "if_version": 9}, 409, key="k")
    await served.call("DELETE", "/blackboards/b/entry", key="k")
    await served.call("PATCH", "/blackboards/b/controls", {"paused": True, "throttle": 2})

    trail = await served.get("/blackboards/b/audit", headers=bearer("view"))

    assert [(each["by"], each["change"]) for each in trail["entries"]] == [
        ("owner", {"paused": True}),
        ("owner", {"throttle": 2}),
        ("owner", {"deleted": ["k"]}),
        ("run-bot", {"written": {"k": 1}}),
    ]
    assert await served.get("/blackboards") == {"b": 0}
    await served.call("PUT", "/blackboards/audit:b/entry", {"value": 1}, 400, key="count")


async def test_a_purge_erases_the_trail_of_the_runs_board(serve, journal):
    served = await serve()
    await served.run("echo", id="r")
    await served.call("PUT", "/blackboards/run:r/entry", {"value": 1}, key="k")
    assert (await served.get("/blackboards/run:r/audit"))["total"] == 1

    await served.runtime.purge("r")

    assert sql(journal, "SELECT count(*) FROM board_entries") == [(0,)]
