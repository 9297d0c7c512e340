"""Which calls need a person, because of what their agent has seen. An `allow` rule lifts this."""

import shlex
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from covey.execution.calls import ToolCall
from covey.execution.context import frame_of
from covey.execution.decisions import Ask
from covey.execution.execution import Execution
from covey.execution.step_state import StepState
from covey.execution.taint import CODE_KINDS, words_of_schema
from covey.execution.threads import invoke
from covey.execution.tool import Tool
from covey.guard.bounds import Bounds
from covey.guard.commands import plain_commands
from covey.guard.hosts import Site
from covey.guard.taint.values import values_in
from covey.journal.store import Store
from covey.types.addresses import addresses_in, is_web_address
from covey.types.taint import Taint
from covey.types.values import Json, encode, texts_in

if TYPE_CHECKING:
    from covey.guard.taint.evidence import Evidence, Text
    from covey.guard.taint.history import Conversations, EvidenceReader

EXPOSED, COMPOSED = "untrusted text", "composed address"
"""The names of the two rules in the audit trail."""


class ExposureRule:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._readers: WeakKeyDictionary[Execution, EvidenceReader] = WeakKeyDictionary()
        self._conversations: Conversations = {}

    async def ask(self, call: ToolCall, bounds: Bounds) -> Ask | None:
        """The question about a tool call, or None if this rule has none."""
        step = frame_of(call.ctx).state
        taint, cause = step.input_taint, _call_by_model(step, bounds)
        if taint.is_private and (cause or taint.is_exposed):
            for address in _fetched_addresses(call):
                evidence = await self._evidence(call)
                is_from_a_model = cause or evidence.is_from_exposed_output(address)
                if is_from_a_model and not evidence.has_seen(address):
                    return _ask_about_address(call, taint)
        is_models_choice = cause is not None and bool(cause.input_taint.sources)
        if not (
            (is_models_choice or taint.is_exposed) and await can_act_outside(call.tool, bounds)
        ):
            return None
        evidence = await self._evidence(call)
        if is_models_choice:
            is_safe = _has_trusted_targets(call, evidence)
        else:  # Code makes its own decisions, unless it passes on what an exposed model wrote.
            is_safe = not any(map(evidence.is_from_exposed_output, _checked_values(call)))
        if is_safe:
            return None
        origins = [f"{name}: {_describe_origin(call, name, evidence)}" for name in call.arguments]
        return _ask_about_effect(call, taint, origins, _suggested_rule(call))

    async def _evidence(self, call: ToolCall) -> "Evidence":
        from covey.guard.taint.history import EvidenceReader

        frame = frame_of(call.ctx)
        if frame.run not in self._readers:
            self._readers[frame.run] = EvidenceReader(self._store, self._conversations)
        return await self._readers[frame.run].before(frame.run, frame.state)


def ask_before_step(call: ToolCall, bounds: Bounds) -> Ask | None:
    """The question about a step with effects, if an exposed model caused it."""
    step = frame_of(call.ctx).state
    assert step.parent is not None
    # The work of another framework's agent is one step, which is not that agent's choice.
    is_agents_work = step.parent.action == "agent" and not step.parent.is_user_code
    cause = _call_by_model(step.parent if is_agents_work else step, bounds)
    if not (call.target.has_effects and cause and cause.input_taint.sources):
        return None
    if not any(e.action == "agent" and e.first_seq >= cause.first_seq for e in step.lineage()):
        return None  # The model called no agent, so this is the step of a hook.
    if cause.action == "agent":
        rule = f"handoff({cause.name})"
    else:
        rule = f"delegate({cause.input['agent']})" if cause.name == "delegate" else cause.name
    return _ask_about_effect(call, cause.input_taint, [], rule)


async def can_act_outside(tool: Tool, bounds: Bounds) -> bool:
    """Files, confined commands and shared state only pass a taint on. So does opening a page."""
    if tool.sandboxed:
        if bounds.sandbox.settings.network:
            return True
        gaps = await invoke(partial(bounds.sandbox.lacking, bounds.workspace))
        return "network" in gaps or "outside" in gaps
    only_passes_taint_on = tool.stateful or tool.subject in ("path", "url", "resource")
    return (tool.has_effects or bool(tool.targets)) and not only_passes_taint_on


def _call_by_model(step: StepState, bounds: Bounds) -> StepState | None:
    """The call by which a model caused this step, which may be the step itself.

    None if only code led here, or if a call on the way was checked already or has an `allow` rule.
    """
    for each in step.lineage():
        caller = each.parent
        if caller is None or (each is not step and each.action == "tool" and each.effect):
            return None
        is_model = caller.reply_taint is not None or caller.kind not in CODE_KINDS
        if caller.action == "agent" and caller.parent and is_model:
            return None if each is not step and _is_allowed(each, bounds) else each
    return None


def _is_allowed(call: StepState, bounds: Bounds) -> bool:
    is_handoff = call.action == "agent"
    tool = "handoff" if is_handoff else call.name
    name = call.name if is_handoff else str(call.input.get("agent", ""))
    rules = (rule for rule in bounds.workspace.rules if not rule.restricts)
    return any(rule.covers(tool) and rule.matches_name(name) for rule in rules)


def _fetched_addresses(call: ToolCall) -> Iterator[str]:
    if call.name == "web_fetch":  # A browser's scripts can read a fragment, and a server cannot.
        yield call.arguments["url"].partition("#")[0]
    elif call.tool.subject == "url":
        yield call.arguments["url"]
    # A search service is the user's own choice, and does not visit what a query names.
    elif call.tool.untrusted and call.tool.read_only and call.name != "web_search":
        for text in texts_in(call.arguments):
            if is_web_address(text):
                yield text
                continue
            for found in addresses_in(text):
                is_link = "/" in found or "?" in found or is_web_address(found)
                if is_link or (found == text.strip() and "@" not in found):
                    yield found


def _has_trusted_targets(call: ToolCall, evidence: "Evidence") -> bool:
    """A call that names no target has nothing that could show it to be the user's wish."""
    named = [call.arguments[name] for name in call.tool.targets if _is_given(call, name)]
    # No text can vouch for a yes, a no or an empty name.
    if not named or not all(any(values_in(each)) for each in named):
        return False
    return all(_is_trusted(evidence.origin_of(value)) for value in _checked_values(call))


def _is_given(call: ToolCall, name: str) -> bool:
    schema, value = call.tool.parameters, call.arguments.get(name)
    empty: tuple[Json, ...] = (
        (None, []) if name in schema.get("required", ()) else (None, [], {}, "")
    )
    return value not in (*empty, schema["properties"][name].get("default"))


def _is_trusted(origin: "Text | None") -> bool:
    return origin is not None and origin.is_trusted


def _checked_values(call: ToolCall) -> Iterator[str]:
    """A target counts whole. Of any other argument, only the addresses in it count."""
    for name, value in call.arguments.items():
        if name in call.tool.targets:
            # A key may be what is acted on, as in {"bob": "editor"}.
            keys = {*texts_in(value, keys=True)} - {*words_of_schema(call.tool.parameters), ""}
            yield from {*values_in(value), *keys} if _is_given(call, name) else ()
        else:
            yield from _addresses(value) if call.tool.targets else values_in(value)


def _addresses(argument: Json) -> Iterator[str]:
    return (found for text in texts_in(argument, keys=True) for found in addresses_in(text))


def _describe_origin(call: ToolCall, name: str, evidence: "Evidence") -> str:
    """Where an argument came from, for a person to read. The worst of its parts comes first."""
    value = call.arguments[name]
    origins = [*map(evidence.origin_of, values_in(value))]
    origin = min(origins, key=_is_trusted, default=None)
    if not origins:
        return "empty, or a yes or no"
    if origin:
        return f"from {origin.where}" + " (untrusted)" * (not origin.is_trusted)
    for address in _addresses(value):
        if not _is_trusted(found := evidence.origin_of(address)):
            source = f"from {found.where} (untrusted)" if found else "of its own"
            return f"written by {call.agent}, with an address {source}"
    return f"written by {call.agent}"


def _suggested_rule(call: ToolCall) -> str:
    """The `allow` rule to suggest. For a single command, the rule names only its program."""
    commands = call.tool.subject == "command" and plain_commands(call.arguments["command"])
    if commands and len(commands) == 1:
        return f"{call.name}({shlex.quote(commands[0][0].text)} *)"
    return call.name


def _ask_about_effect(call: ToolCall, taint: Taint, origins: list[str], rule: str) -> Ask:
    lines = [
        f"Let {call.agent} call {call.name}? {_describe_sources(taint)}",
        *(f"  {e}" for e in origins),
    ]
    return _ask(EXPOSED, lines, rule, taint)


def _ask_about_address(call: ToolCall, taint: Taint) -> Ask:
    is_builtin = call.tool.subject == "url"
    rule = f"{call.name}({Site.of(call.arguments['url']).host})" if is_builtin else call.name
    reason = "It has read private data, and has composed this address, which could carry some."
    lines = [f"Let {call.agent} call {call.name}? {reason}"]
    if taint.sources:
        lines.append(_describe_sources(taint))
    return _ask(COMPOSED, lines, rule, taint)


def _describe_sources(taint: Taint) -> str:
    return f"It acts on untrusted text from {', '.join(map(str, taint.sources))}."


def _ask(name: str, lines: list[str], rule: str, taint: Taint) -> Ask:
    # An attacker chooses some of these words, and must not be able to add a line of advice.
    shown = [" ".join(line.splitlines()) for line in lines]
    advice = f"To allow such calls, add to the policy: allow: [{encode(rule).decode()}]"
    facts = {"sources": [*map(str, taint.sources)]} if taint.sources else {}
    return Ask(name, "high", facts, question="\n".join([*shown, advice]), needs_person=True)
