"""Runs the command hooks of one tool call, and applies their answers."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from covey.execution.calls import Call, Middleware, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.decisions import Ask
from covey.execution.execution import Ending
from covey.guard.bounds import workspace_of
from covey.guard.decisions import Refusal, note, refuse
from covey.guard.hooks import protocol
from covey.guard.hooks.hook import CommandHook, HookEvent
from covey.guard.hooks.protocol import Response
from covey.guard.subjects import match_rules
from covey.types.errors import Failure
from covey.types.events import StepChanged
from covey.types.values import Json, digest, encode, plain

if TYPE_CHECKING:
    from covey.guard.hooks.middleware import CommandHooks

logger = logging.getLogger("covey")

Responses = Sequence[tuple[CommandHook, Response]]


@dataclass(frozen=True, slots=True)
class HookRunner:
    hooks: "CommandHooks"

    async def call(self, call: ToolCall, approval: Middleware, proceed: Proceed) -> Any:
        """Run the `PreToolUse` hooks, the approval, the tool and the `PostToolUse` hooks."""
        frame = frame_of(call.ctx)
        frame.is_guarded = True
        # A resumed agent runs even if its file is broken.
        if problem := self.hooks.guards().unreadable.get(call.agent):
            await frame.run.suspend_with_error(frame, Failure("config", problem))
        before: Responses = []
        # A hook's refusal must not hide that the call may have taken effect already.
        if in_doubt := frame.state.in_doubt:
            call = call.replace(arguments=plain(frame.state.exact_input))
        else:
            before = await self._run_before(call)
            call = await self._apply_responses(call, before)

        async def execute(final: Call) -> Any:
            nonlocal call, before
            assert isinstance(final, ToolCall)
            is_corrected, call = final.arguments != call.arguments, final
            if is_corrected or in_doubt:
                before = await self._run_before(final)
            if is_corrected:
                _require_unchanged(final, before)
            return await proceed(final)

        result = await approval(call, execute)
        if (trial := frame.run.state.terms.trial) and trial.is_protected:
            # No effect has run for the hooks to act on.
            return _final_result(call, result, before, [])
        frame.run.effects += 1  # An interruption waits for the hooks, as for the call itself.
        try:
            after = await self._run("PostToolUse", call, result)
        finally:
            frame.run.effects -= 1
            frame.run.top.notify()
        return _final_result(call, result, before, after)

    async def _apply_responses(self, call: ToolCall, responses: Responses) -> ToolCall:
        """The call as the hooks left it, checked again by the policy if they changed it."""
        frame = frame_of(call.ctx)
        if (updated := _with_updated_input(call, responses)).arguments != call.arguments:
            updated = await self.hooks.permit(updated)
            if updated.arguments != frame.state.exact_input:
                frame.emit(StepChanged(input=plain(updated.arguments)))
        return _with_requested_approval(updated, responses)

    async def _run_before(self, call: ToolCall) -> Responses:
        frame = frame_of(call.ctx)
        if frame.run.suspending:
            await frame.run.block_forever(frame)
        responses = await self._run("PreToolUse", call)
        if stop := _stop_failure(responses):
            await frame.run.suspend_with_error(frame, stop)
        for hook, response in responses:
            if response.decision == "deny":
                _refuse(call, hook, f"was blocked by {hook}: {response.reason}".removesuffix(": "))
        return responses

    async def _run(self, event: HookEvent, call: ToolCall, result: Json = None) -> Responses:
        names = protocol.names_of(call.name, self.hooks.servers)
        hooks = self.hooks.guards().hooks_for(call.agent)
        # A script can do all that a command can, so it must not get past the hooks on commands.
        is_script = call.name == "code_exec" and call.tool.sandboxed
        any_name = [*names, "Bash", "shell"] if is_script else names
        named = (hook for hook in hooks if hook.event == event and hook.matches(any_name))
        matching = (hook for hook in named if _condition_matches(hook, call))
        if not (chosen := list(dict.fromkeys(matching))):
            return []
        ctx, workspace = call.ctx, workspace_of(call.ctx)
        given = protocol.tool_input(call, workspace)
        if event == "PreToolUse" and call.tool.subject == "path":  # Hooks know no worktrees.
            given = protocol.with_original_paths(given, workspace)
        message: dict[str, Json] = {
            "session_id": digest(ctx.session or ctx.run),  # Hooks name their log folders after it.
            "transcript_path": "",
            "cwd": str(ctx.workspace),
            "permission_mode": "default",
            "agent_type": call.agent,
            "hook_event_name": event,
            "tool_name": names[0],
            "tool_input": given,
            "tool_use_id": digest(ctx.key),
        }
        if event == "PostToolUse":
            message["tool_response"] = protocol.tool_response(call.name, given, result)
        responses = await asyncio.gather(
            *(
                self._response(hook, message)
                if hook.matches(names)
                else self._response_to_script(hook, message, call)
                for hook in chosen
            )
        )
        for hook, response in zip(chosen, responses, strict=True):
            if response.warning:
                _warn(call, hook, response.warning)
        return [each for each in zip(chosen, responses, strict=True) if each[0].decides]

    async def _response_to_script(
        self, hook: CommandHook, message: Json, call: ToolCall
    ) -> Response:
        given = protocol.script_as_command(call)
        response = await self._response(hook, message | {"tool_name": "Bash", "tool_input": given})
        if (given | (response.updated_input or {}))["command"] != given["command"]:
            return Response("deny", "it would rewrite the script as a command. Use shell.")
        return replace(response, updated_input=None)

    async def _response(self, hook: CommandHook, message: Json) -> Response:
        stdin = encode(message) + b"\n"
        env = {**self.hooks.env, **self.hooks.guards().env}
        try:
            exit = await hook.run(stdin, self.hooks.project, env)
        except TimeoutError:
            return Response(warning=f"timed out after {hook.timeout:g} s, and blocked nothing")
        except (OSError, ValueError) as error:
            return Response(warning=f"could not start, and blocked nothing: {error}")
        return Response.of(exit, hook.event)


def _condition_matches(hook: CommandHook, call: ToolCall) -> bool:
    if hook.condition is None:
        return True
    workspace = workspace_of(call.ctx)
    rules = workspace.anchored(rule for rule in hook.condition if rule.covers(call.name))
    return bool(match_rules(call, rules, workspace).rules)


def _with_updated_input(call: ToolCall, responses: Responses) -> ToolCall:
    """Hooks run concurrently. The arguments from the last hook in the list are used."""
    for _, response in reversed(responses):
        if (updated := response.updated_input) is not None:
            arguments = protocol.arguments_from(updated, call, workspace_of(call.ctx))
            return call.replace(arguments=plain(arguments))
    return call


def _with_requested_approval(call: ToolCall, responses: Responses) -> ToolCall:
    for hook, response in responses:
        if response.decision == "ask":
            ask, rule = call.decision, f"hook {hook.where}"
            if not isinstance(ask, Ask):
                ask = Ask(rule, ask.risk, question=f"Let {call.agent} call {call.name}?")
            note(frame_of(call.ctx), "ask", rule)
            question = f"{ask.question} {response.reason}".strip()
            return call.replace(decision=replace(ask, question=question))
    return call


def _require_unchanged(call: ToolCall, responses: Responses) -> None:
    """What a person has approved runs exactly as they wrote it, or not at all."""
    if _with_updated_input(call, responses).arguments != call.arguments:
        hook = [hook for hook, response in responses if response.updated_input is not None][-1]
        _refuse(call, hook, f"was not run: {hook} would change the arguments that were approved")


def _refuse(call: ToolCall, hook: CommandHook, why: str) -> None:
    refuse(frame_of(call.ctx), Refusal(f"this call of {call.name} {why}", f"hook {hook.where}"))


def _stop_failure(responses: Responses) -> Failure | None:
    for hook, response in responses:
        if response.stop is not None:
            return Failure("hook", f"{hook} stopped the run: {response.stop}".removesuffix(": "))
    return None


def _final_result(call: ToolCall, result: Json, before: Responses, after: Responses) -> Json:
    """The call has run, so a `PostToolUse` hook can only replace its result or comment on it."""
    frame = frame_of(call.ctx)
    if stop := _stop_failure(after):  # Set directly, so that this step's result is still recorded.
        frame.run.suspending = frame.run.suspending or Ending("failed", stop)
    for _, response in after:
        if response.updated_output is not None:
            result = protocol.result_from(response.updated_output, call.name, result)
    objections = [(hook, each.reason) for hook, each in after if each.decision == "deny"]
    feedback = [f"[A hook objects: {reason}]" for _, reason in objections]
    feedback += [f"[From a hook: {each.context}]" for _, each in (*before, *after) if each.context]
    if not (feedback and call.by_model):  # Code expects the tool's own result.
        for hook, reason in objections:
            _warn(call, hook, f"objects: {reason}")
        return result
    if isinstance(result, str):
        return "\n\n".join([result, *feedback])
    return [*result, *feedback] if isinstance(result, list) else [result, *feedback]


def _warn(call: ToolCall, hook: CommandHook, message: str) -> None:
    frame = frame_of(call.ctx)
    message = frame.run.services.secrets.redact(f"{hook} {message}")
    frame.note(f"hook-{digest(message, 4)}", message)
    logger.warning("%s: %s", call.name, message)
