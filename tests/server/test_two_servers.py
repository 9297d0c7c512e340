"""Two servers on one PostgreSQL journal, as behind a load balancer."""

import asyncio

import pytest

import covey
from tests.server.support import API
from tests.server.test_pages import look

pytestmark = [pytest.mark.postgres, pytest.mark.parametrize("journal", ["postgres"], indirect=True)]


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def servers(serve, paid):
    @covey.tool(approval=True)
    def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    @covey.agent
    async def payer(task, ctx):
        return await ctx.call_tool(pay, {"cents": 5}, name="pay")

    return await serve(payer), await serve(payer)


async def post_to_each(servers, paths, body=None):
    """At the same time. Returns the statuses, lowest first."""
    requests = (
        each.client.post(f"{API}{path}?wait=100", json=body)
        for each, path in zip(servers, paths, strict=True)
    )
    return sorted(each.status_code for each in await asyncio.gather(*requests))


async def test_an_approval_from_one_server_is_answered_on_the_other_and_followed(servers, paid):
    first, second = servers
    (asked,) = (await first.run("payer", "Pay Ann", id="r", user="ann"))["approvals"]
    assert "Pay Ann" in (await look(second, "/approvals")).text

    await second.post(f"/approvals/{asked['id']}/approve", {"arguments": {"cents": 3}})

    *_, last = [each async for each in first.events("r", follow="true")]
    assert (last["outcome"]["result"], paid) == (3, [3])


@pytest.mark.parametrize(("other", "statuses"), [("approve", [202, 202]), ("reject", [202, 409])])
async def test_two_answers_at_once_have_one_effect_at_most(servers, paid, other, statuses):
    (asked,) = (await servers[0].run("payer", id="r"))["approvals"]
    paths = [f"/approvals/{asked['id']}/{verb}" for verb in ("approve", other)]

    assert await post_to_each(servers, paths) == statuses

    (status,) = {(await each.get("/runs/r", wait=100))["status"] for each in servers}
    assert (status, paid) in (("completed", [5]), ("rejected", []))


async def test_a_run_or_a_fork_sent_to_both_servers_starts_once(servers, paid):
    first, second = servers
    assert await post_to_each(servers, ["/runs"] * 2, {"agent": "payer", "id": "r"}) == [200, 201]
    (asked,) = (await first.get("/runs/r", wait=100))["approvals"]
    await first.post(f"/approvals/{asked['id']}/approve", wait=100)

    body = {"step": "payer/pay", "id": "f"}
    assert await post_to_each(servers, ["/runs/r/fork"] * 2, body) == [200, 201]

    (again,) = (await first.get("/runs/f", wait=100))["approvals"]
    assert ((await second.get("/runs/r"))["forks"], paid) == (["f"], [5])
    done = await second.post(f"/approvals/{again['id']}/approve", wait=100)
    assert (done["status"], paid) == ("completed", [5, 5])
