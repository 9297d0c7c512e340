"""A `Context` without a run, for unit tests of tools and function agents."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from covey.execution.context import Context, DepsT
from covey.execution.threads import invoke
from covey.types.errors import ConfigError
from covey.types.values import plain


class _UnitContext(Context[Any]):
    """Its attributes replace the properties that a real context reads from its run."""

    run = agent = correlation_id = "test"
    key = "test/step"
    user = session = deps = None
    labels: Mapping[str, str] = MappingProxyType({})
    workspace = Path()

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)

    async def step(self, name: str, fn: Callable[..., Any], *args: Any, **_: Any) -> Any:
        return plain(await invoke(partial(fn, *args), name=name))

    async def patched(self, name: str) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        if name not in Context.__slots__:
            raise AttributeError(name)
        raise ConfigError(
            "covey.testing.context() has no run, which calls, waits, messages, memory and the "
            'blackboard need. Test this with covey.Runtime(journal=":memory:") and its call_tool.'
        )


def context(
    *,
    user: str | None = None,
    deps: DepsT | None = None,
    session: str | None = None,
    labels: Mapping[str, str] | None = None,
    workspace: str | Path = ".",
) -> Context[DepsT]:
    """A `ctx` to pass to a tool that a test calls as a function. Its `step` records nothing."""
    return _UnitContext(
        user=user,
        deps=deps,
        session=session,
        labels=dict(labels or {}),
        workspace=Path(workspace).resolve(),
    )
