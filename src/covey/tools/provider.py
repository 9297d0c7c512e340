"""Tools that the model's provider runs within a reply: its web search and its code execution."""

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from covey.execution.tool import Tool, wire_name
from covey.types.errors import ToolError
from covey.types.messages import PROVIDER_CODE, PROVIDER_SEARCH, ProviderToolSpec, ToolSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class ProviderTool(Tool):
    """An agent has one only if it names it. The policy decides whether the model is offered it."""

    @cached_property
    def spec(self) -> ToolSpec:
        return ProviderToolSpec(wire_name(self.name), self.description, None)


def _refuse(*_: object) -> NoReturn:
    raise ToolError("only a model can use its provider's tools. List this one in an agent's tools.")


PROVIDER_TOOLS = tuple(
    ProviderTool(name=name, description=description, invoke=_refuse, read_only=True, risk="medium")
    for name, description in (
        (PROVIDER_SEARCH, "The model's provider searches the web, and the answer cites the pages."),
        (PROVIDER_CODE, "The model's provider runs code in a container of its own."),
    )
)
