"""Checks the MCP SDK's version, since some frameworks pin one that is too old to use.

Before 2.4 the SDK cannot tell a call that was never accepted from one that may have had an effect.
"""

import re
from functools import cache

from covey.types.errors import ToolError

MIN_VERSION = (2, 4)


def require_sdk(
    what: str, instead: str = "give the server to one of that framework's agents"
) -> None:
    """Call this before importing the SDK."""
    installed = _version()
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < MIN_VERSION:
        minimum = ".".join(map(str, MIN_VERSION))
        raise ToolError(
            f"{what} needs version {minimum} or later of the mcp package, and {installed} is "
            "installed. Upgrade it. If a framework holds it back, as CrewAI, Strands and Semantic "
            f"Kernel do, {instead} instead."
        )


@cache
def _version() -> str:
    from importlib.metadata import version

    return version("mcp")
