from decimal import Decimal

import pytest

import covey
from covey.testing import context


def test_a_tool_reads_what_it_was_given(tmp_path):
    @covey.tool
    def whoami(ctx: covey.Context[dict]):
        return ctx.deps[ctx.user], ctx.session, ctx.labels["team"], ctx.workspace, ctx.key

    ctx = context(user="u1", deps={"u1": 40}, session="s", labels={"team": "a"})

    assert whoami(ctx) == (40, "s", "a", tmp_path, "test/step")
    assert whoami.parameters["properties"] == {}


async def test_a_step_calls_its_function_and_gives_json_as_in_a_run():
    assert await context().step("price", Decimal, "1.10", read_only=True) == "1.10"


async def test_what_needs_a_run_says_so():
    with pytest.raises(covey.ConfigError, match="has no run"):
        await context().approve("Pay?")
    with pytest.raises(covey.ConfigError, match="has no run"):
        await context().memory.search("kettles")
