import contextlib

import pytest

from tests.server.support import SETTINGS, clerk, echo, serving


@pytest.fixture
async def serve(runtime):
    """Serves `clerk`, `echo` and any further agents, with a token for each role."""

    async with contextlib.AsyncExitStack() as stack:

        async def start(*agents, server=None, deps=None, **settings):
            own = {"server": SETTINGS["server"] | (server or {})}
            made = runtime(clerk, echo, *agents, **SETTINGS | own | settings)
            return await stack.enter_async_context(serving(made, deps=deps))

        yield start
