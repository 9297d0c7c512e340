"""The JSON that a hook reads and writes, with Claude Code's names for tools and arguments."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from covey.execution.calls import ToolCall
from covey.execution.tool import Arguments
from covey.guard.claude_rules import CLAUDE_TOOLS
from covey.guard.hooks.hook import Exit, HookEvent
from covey.guard.rules import mcp_name
from covey.guard.workspace import Workspace
from covey.types.values import Json, as_text, decode

BLOCKING_EXIT = 2
MAX_MESSAGE = 10_000

# Claude Code's names for arguments, by covey's.
_ARGUMENTS = {
    "read": {"path": "file_path"},
    "write": {"path": "file_path"},
    "edit": {"path": "file_path", "old": "old_string", "new": "new_string"},
    "grep": {"ignore_case": "-i"},
    "delegate": {"agent": "subagent_type"},
    "skill": {"name": "skill"},
}


def names_of(tool: str, servers: Iterable[str]) -> list[str]:
    """The names by which a matcher may refer to a tool. The hook's input carries the first."""
    if server := max((s for s in servers if tool.startswith(f"{s}.")), key=len, default=None):
        return [mcp_name(server, tool[len(server) + 1 :]), tool]
    return [*(theirs for theirs, ours in CLAUDE_TOOLS.items() if ours == tool), tool]


def tool_input(call: ToolCall, workspace: Workspace) -> Arguments:
    """The arguments for a hook. Paths are resolved, so that no other spelling bypasses it."""
    given = dict(call.arguments)
    if call.tool.subject == "path" and given.get("path"):
        given["path"] = str(workspace.locate(given["path"]).path)
    if call.name == "shell" and isinstance(given.get("timeout"), int | float):
        given["timeout"] = round(given["timeout"] * 1000)
    names = _ARGUMENTS.get(call.name, {})
    return {names.get(name, name): value for name, value in given.items()}


def with_original_paths(given: Arguments, workspace: Workspace) -> Arguments:
    paths = {key: given[key] for key in ("path", "file_path") if given.get(key)}
    return given | {key: str(workspace.original_of(Path(path))) for key, path in paths.items()}


def script_as_command(call: ToolCall) -> Arguments:
    """A call of `code_exec` as the `Bash` call with which Claude Code would run that script."""
    return {"command": shlex.join(["python", "-c", call.arguments["code"]])}


def arguments_from(updated: Arguments, call: ToolCall, workspace: Workspace) -> Arguments:
    """The reverse of `tool_input`. What the hook left alone stays as the caller wrote it."""
    before = tool_input(call, workspace)
    names = {theirs: ours for ours, theirs in _ARGUMENTS.get(call.name, {}).items()}
    is_built_in = call.name in CLAUDE_TOOLS.values()
    arguments = {}
    for theirs, value in updated.items():
        name = names.get(theirs, theirs)
        if theirs in before and before[theirs] == value:
            arguments[name] = call.arguments[name]
        elif (call.name, name) == ("shell", "timeout") and isinstance(value, int | float):
            arguments[name] = value / 1000
        # Claude Code's tools have arguments that covey's lack, such as `description`.
        elif not is_built_in or name in call.tool.parameters.get("properties", ()):
            arguments[name] = value
    return arguments


def tool_response(tool: str, given: Arguments, result: Json) -> Json:
    """`given` is the call's `tool_input`."""
    path = given.get("file_path")
    if tool in ("shell", "code_exec") and isinstance(result, dict):
        return result | {"interrupted": bool(result.get("timed_out")), "isImage": False}
    if tool == "read" and path:
        return {"type": "text", "file": {"filePath": path, "content": result}}
    if tool in ("write", "edit") and path:
        return {"filePath": path, "success": True}
    return result


def result_from(updated: Json, tool: str, result: Json) -> Json:
    """The reverse of `tool_response`. Any other shape replaces the result whole."""
    match tool, updated, result:
        case "shell" | "code_exec", dict(), dict():
            return result | {stream: updated.get(stream, "") for stream in ("stdout", "stderr")}
        case "read", {"file": {"content": content}}, _:
            return content
    return updated


@dataclass(frozen=True, slots=True)
class Response:
    """A hook's answer. `allow` counts as no decision, since a hook cannot widen the policy."""

    decision: Literal["deny", "ask"] | None = None
    reason: str = ""
    updated_input: Arguments | None = None
    updated_output: Json = None
    context: str = ""
    """For the model."""
    warning: str = ""
    """For the user."""
    stop: str | None = None
    """Why the run should stop."""

    @classmethod
    def of(cls, exit: Exit, event: HookEvent) -> Self:
        output, stderr = _object_in(exit.stdout), _text(exit.stderr)
        if not output and exit.code not in (0, BLOCKING_EXIT):
            why = stderr.partition("\n")[0] or "no message"
            return cls(warning=f"failed with exit code {exit.code}, and blocked nothing: {why}")
        specific = own if isinstance(own := output.get("hookSpecificOutput"), dict) else {}
        permission = specific.get("permissionDecision") if event == "PreToolUse" else None
        reason = _text(specific.get("permissionDecisionReason") or output.get("reason"))
        decision: Literal["deny", "ask"] | None = None
        if permission == "deny" or output.get("decision") == "block":
            decision, reason = "deny", reason or stderr
        elif exit.code == BLOCKING_EXIT:
            decision, reason = "deny", stderr
        elif permission in ("ask", "defer"):
            decision = "ask"
        updated = specific.get("updatedInput")
        return cls(
            decision=decision,
            reason=reason,
            updated_input=updated if isinstance(updated, dict) else None,
            updated_output=specific.get("updatedToolOutput", specific.get("updatedMCPToolOutput")),
            context=_text(specific.get("additionalContext")),
            warning=(message := _text(output.get("systemMessage"))) and f"says: {message}",
            stop=_text(output.get("stopReason")) if output.get("continue") is False else None,
        )


def _object_in(stdout: str) -> dict[str, Json]:
    try:
        output = decode(stdout.strip())
    except ValueError:
        return {}
    return output if isinstance(output, dict) else {}


def _text(value: Json) -> str:
    return "" if value is None else as_text(value).strip()[:MAX_MESSAGE]
