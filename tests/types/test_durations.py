import math
import sys
from datetime import timedelta

import pytest

import covey
from covey.types.outcome import Approval


@pytest.mark.parametrize("day", [timedelta(days=1), 86_400, 86_400.0, "1d", "24h"])
async def test_an_age_is_a_timedelta_or_seconds_or_text(runtime, day):
    rt = runtime()
    done = await rt.run(covey.agent(lambda task: 1, name="one"))

    assert [info.run for info in await rt.runs(newer_than=day)] == [done.run]
    assert await rt.runs(older_than=day) == await rt.purge(older_than=day) == []
    assert await rt.purge(older_than=0) == [done.run]


@pytest.mark.parametrize("age", ["30", "soon", -1, timedelta(-1), True, math.nan, 10**400, [1]])
async def test_anything_else_is_no_age(runtime, age):
    with pytest.raises(covey.ConfigError, match="older_than: "):
        await runtime().purge(older_than=age)


@pytest.mark.parametrize("seconds", [sys.maxsize, math.inf, math.nan, 10**400])
async def test_an_expiry_beyond_the_limit_is_refused_before_anyone_is_asked(runtime, seconds):
    async def gate(task, ctx):
        await ctx.approve("Go on?", expires_in=seconds)

    outcome = await runtime().run(gate)

    assert "at most 1,000,000,000" in outcome.error.message
    assert outcome.approvals == []
    with pytest.raises(covey.ConfigError, match="expires_in"):
        covey.tool(lambda: 1, name="pay", expires_in=seconds)
    with pytest.raises(covey.ConfigError, match="approval_timeout"):
        runtime(limits={"approval_timeout": seconds})
    with pytest.raises(covey.ConfigError, match="grant_seconds"):
        runtime(guardian={"grant_seconds": seconds})


def test_a_stored_expiry_past_every_date_can_be_shown():
    stored = Approval("id", "run", "step", "agent", "gate", "Go on?", expires_at=float(sys.maxsize))
    assert stored.to_json()["expires_at"].startswith("9999-")
