"""Runs the tool calls of a model's reply, and turns each result or error into a message."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from covey.agents import tool_search
from covey.agents.excerpts import PAGER, Excerpts
from covey.agents.tool_search import ToolSearch
from covey.execution.context import call_target
from covey.execution.frame import Frame
from covey.execution.middleware.approval import correction_notice
from covey.execution.requests import call_name, turn_name
from covey.execution.scheduler import ToolCallScheduler
from covey.execution.tool import Tool, wire_name
from covey.tools.builtin import BUILTIN_NAMES
from covey.tools.skill import SkillTool
from covey.types.errors import ConfigError, StepError, ToolError, unknown
from covey.types.images import split_images
from covey.types.limits import MB
from covey.types.messages import File, Message, Stop, ToolSpec, ToolUse
from covey.types.secrets import MARK, holds_mask
from covey.types.values import Json, as_text

# Tools are searched for, and not listed, once they take more than this share of the window.
FOR_TOOLS = 0.1
MIN_SEARCHED = 20
# A larger window does not make a long list cheaper, or easier to choose from.
ASSUMED_WINDOW, MAX_COUNTED_WINDOW = 100_000, 200_000
# In base64.
MAX_IMAGE_BYTES = 5 * MB
_MASKED = (
    f"the arguments hold {MARK}, which hides a secret from you and is no real value. The tool did "
    "not run. Make the call without it. To change a file that holds a secret, edit only the parts "
    "around the secret."
)


@dataclass(frozen=True, slots=True)
class Result:
    text: str
    is_error: bool = False
    images: tuple[File, ...] = ()


class ToolExecutor:
    def __init__(
        self, frame: Frame, tools: Sequence[Tool], excerpts: Excerpts, window: int | None
    ) -> None:
        self._frame = frame
        self._excerpts = excerpts
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.spec.name, tool) is not tool:
                raise ConfigError(
                    f'agent "{frame.scope.agent}" has two tools called "{tool.spec.name}"'
                )
        self._search: ToolSearch | None = None
        self._listed = tuple(tool.spec for tool in self._tools.values())
        self._specs, self._loaded = self._listed, list[ToolSpec]()
        if (
            tool_search.NAME in (frame.state.notes or ())
            or turn_name(1) not in frame.state.children
        ):
            self.search_if_too_many(window, note=tool_search.NAME)

    def search_if_too_many(self, window: int | None, *, note: str) -> bool:
        """Put `tool_search` in place of tools that take too much of `window`. True if it did.

        The decision is recorded under `note`, since a resume may use a model with another window.
        """
        if tool_search.NAME in self._tools:
            return False
        tools = [tool for tool in self._tools.values() if _is_searchable(tool)]
        if not (limit := (self._frame.state.notes or {}).get(note)):
            limit = int(FOR_TOOLS * min(window or ASSUMED_WINDOW, MAX_COUNTED_WINDOW))
            sizes = (tool_search.tokens_of(tool.spec) for tool in tools)
            if len(tools) < MIN_SEARCHED or sum(sizes) <= limit:
                return False
            self._frame.note(note, limit)
        self._search = ToolSearch(tools, limit)
        self._tools[tool_search.NAME] = self._search.tool
        hidden = set(tools)
        self._listed = tuple(tool.spec for tool in self._tools.values() if tool not in hidden)
        self._specs = self._listed
        return True

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        """The same object until the list changes. The pager is added once there is an excerpt."""
        if self._excerpts.any and (pager := self._excerpts.pager).name not in self._tools:
            self._tools[pager.name] = pager
            self._listed += (pager.spec,)
            self._specs = (*self._listed, *self._loaded)
        if self._search and self._search.loaded != self._loaded:
            self._loaded = self._search.loaded
            self._specs = (*self._listed, *self._loaded)
        return self._specs

    def load_tools_called_in(self, history: Sequence[Message]) -> None:
        if self._search:
            self._search.load([wire_name(call.name) for each in history for call in each.calls])

    async def run(self, calls: Sequence[ToolUse], turn: int, *, stop: Stop) -> list[Result]:
        """The results, in the order of the calls."""
        tools = [self._tool_for(call, stop, last=call is calls[-1]) for call in calls]
        frames = [
            self._frame.child(call_name(turn, n, call.name)) for n, call in enumerate(calls, 1)
        ]
        if len(calls) == 1:
            results = [await _result(frames[0], tools[0], calls[0])]
        else:
            scheduler = ToolCallScheduler(self._frame)
            async with asyncio.TaskGroup() as group:
                tasks = []
                for frame, tool, call in zip(frames, tools, calls, strict=True):
                    await scheduler.add(frame, alone=tool.has_effects)
                    tasks.append(group.create_task(_result(frame, tool, call, scheduler)))
            results = [task.result() for task in tasks]
        self._frame.unhandled.clear()  # The model is told of every failure, and decides what to do.
        if search := self._search:
            search.load([wire_name(call.name) for call in calls])
            for tool, result in zip(tools, results, strict=True):
                if tool is search.tool:
                    search.load_results(result.text)
        return results

    def _tool_for(self, call: ToolUse, stop: Stop, *, last: bool) -> Tool:
        tool = self._tools.get(wire_name(call.name))
        if tool is None:
            listed = [spec.name for spec in self._specs]
            reasons = [unknown("tool", call.name, listed), call.problem]
            return _refusal(call.name, " ".join(filter(None, reasons)))
        if stop == "refusal":
            return _refusal(tool.name, "the provider stopped this reply. The tool did not run.")
        # An output cap just before the arguments' first character leaves them valid but empty.
        if stop == "length" and last and (call.problem or not call.arguments):
            problem = "your reply reached its output limit, so the arguments were cut off"
            return _refusal(tool.name, f"{problem}. The tool did not run. Send less at a time.")
        if call.problem:
            return _refusal(tool.name, f"{call.problem}. The tool did not run.")
        if holds_mask(call.arguments):
            return _refusal(tool.name, _MASKED)
        return tool


def _is_searchable(tool: Tool) -> bool:
    """covey's own tools are few and general, so they are always listed."""
    is_own = tool.name in BUILTIN_NAMES or tool.name == PAGER or isinstance(tool, SkillTool)
    return not (is_own or tool.toolset)


async def _result(
    frame: Frame, tool: Tool, call: ToolUse, scheduler: ToolCallScheduler | None = None
) -> Result:
    try:
        value = await call_target(frame, tool, call.arguments, by_model=True, scheduler=scheduler)
    except StepError as error:
        result = Result(f"Error: {error}", is_error=True)
    else:
        result = _for_model(value)
    if notice := correction_notice(frame.state):
        return replace(result, text=frame.run.services.secrets.mask(notice) + result.text)
    return result


def _for_model(value: Json) -> Result:
    if isinstance(value, str):
        return Result(value)
    rest, images = split_images(value)
    if not images:
        return Result(as_text(value))
    # The model is told now, since a provider's refusal would come again on every resume.
    shown = tuple(image for image in images if len(image.base64) <= MAX_IMAGE_BYTES)
    rest += [f"[{image.name} is too large to show.]" for image in images if image not in shown]
    return Result("\n".join(map(as_text, rest)), images=shown)


def _refusal(name: str, reason: str) -> Tool:
    """A tool that only fails, so that an impossible call is recorded like any other."""

    def refuse(*_: object) -> NoReturn:
        raise ToolError(reason, kind="arguments")

    return Tool(name=name, invoke=refuse, check=refuse, read_only=True)
