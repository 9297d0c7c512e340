"""covey can be installed with an SDK that is too old to use, as some frameworks insist on one.

Before 2.4 the SDK cannot tell a call that a server never took from one that may have had an effect.
"""

import re
from functools import cache

from covey.types.errors import ToolError

OLDEST = (2, 4)


def require_sdk(
    what: str, instead: str = "give the server to one of that framework's agents"
) -> None:
    """Call this before importing the SDK."""
    installed = _version()
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise ToolError(
            f"{what} needs version {oldest} or later of the mcp package, and {installed} is "
            "installed. Upgrade it. If a framework holds it back, as CrewAI, Strands and Semantic "
            f"Kernel do, {instead} instead."
        )


@cache
def _version() -> str:
    from importlib.metadata import version

    return version("mcp")
