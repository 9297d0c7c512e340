"""Asks the person at the terminal for approvals."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from covey.cli.always import FILE, AlwaysAllowed, rules_for
from covey.cli.output import describe_approval, json_argument, note, print_diff, whoami
from covey.cli.stdin import Escaped
from covey.cli.terminal import Terminal
from covey.execution.run_state import RunState
from covey.guard.rules import Rule
from covey.runtime.asked_calls import TEXT_ARGUMENTS, AskedCall, asked_call, diff_of
from covey.runtime.config import RuntimeConfig
from covey.tools.delegate import NAME as DELEGATE
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import Answer, Approval

_PROMPT = "[y]es, [n]o or [l]ater, and a note if you like: "
_PROMPT_IN_DOUBT = "[y]es, run it; [r]esult JSON, it did happen; [n]o, nobody knows; or [l]ater: "
_STEP_ENDS = (ev.StepCompleted, ev.StepFailed, ev.StepCancelled)
_FOR_SESSION, _FOR_PROJECT = ("s", "session"), ("p", "project")


class TerminalApprover:
    """After Escape, the turn's open calls are rejected before the turn is stopped.

    Otherwise they would stay in the inbox, and the next turn's model would wait for them.
    """

    def __init__(self, terminal: Terminal, config: RuntimeConfig, stop: Callable[[], None]) -> None:
        self._terminal, self._config, self._stop = terminal, config, stop
        self._always = AlwaysAllowed(config.folder)
        self._asking = asyncio.Lock()
        self._unanswered: set[str] = set()
        """The approvals that are being asked, or whose answers are not in the journal yet."""
        self._open_calls: set[str] = set()
        """The steps of tool calls. A call that has yet to ask must be rejected too."""
        self._stopped_agent = ""
        self._is_stopping = self._has_stopped = False

    async def ask(self, approval: Approval) -> Answer | None:
        self._unanswered.add(approval.id)
        answer = None
        try:
            answer = await self._answer(approval)
            return answer
        finally:
            if answer is None:
                self._settle(approval.id)

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ApprovalAnswered):
            self._settle(event.id)
        elif isinstance(event, ev.StepStarted) and event.action == "tool":
            if event.name != DELEGATE:
                self._open_calls.add(event.step)
        elif isinstance(event, _STEP_ENDS) and event.step in self._open_calls:
            self._open_calls.remove(event.step)
            self._stop_if_settled()
        elif isinstance(event, ev.RunEnded):
            self._unanswered, self._open_calls, self._is_stopping = set(), set(), False

    def _settle(self, id: str) -> None:
        self._unanswered.discard(id)
        self._stop_if_settled()

    def _stop_if_settled(self) -> None:
        if self._is_stopping and not (self._unanswered or self._has_stopped):
            parents = {each.rpartition("/")[0] for each in self._open_calls}
            if self._stopped_agent not in parents:
                self._has_stopped = True
                self._stop()

    async def _answer(self, approval: Approval) -> Answer | None:
        call = AskedCall(approval)
        if approval.kind == "tool":
            state = RunState(await self._config.store.verified_events(approval.run))
            call = asked_call(self._config, approval, state)
        if answer := self._without_asking(call):
            return answer
        async with self._asking:
            # An answer to the previous question may settle this question too.
            if (answer := self._without_asking(call)) or self._is_stopping:
                return answer
            async with self._terminal.asking(approval):
                self._show(call)
                try:
                    return await self._read_answer(approval, rules_for(call))
                except Escaped:
                    self._is_stopping, self._has_stopped = True, False
                    self._stopped_agent = approval.step.rpartition("/")[0]
                    return self._without_asking(call)

    def _without_asking(self, call: AskedCall) -> Answer | None:
        if self._is_stopping:
            is_call = call.approval.kind == "tool"
            return Answer(False, whoami(), "the user stopped the turn") if is_call else None
        rules = self._always.matching(call)
        return _always(rules) if rules else None

    def _show(self, call: AskedCall) -> None:
        approval = call.approval
        if diff := diff_of(self._config, call):
            in_diff = TEXT_ARGUMENTS[approval.tool or ""]
            others = {name: each for name, each in approval.data.items() if name not in in_diff}
            approval = replace(approval, data=others)
        note(f"\n{describe_approval(approval)}")
        if diff:
            print_diff(diff, margin="  ", to_stderr=True)

    async def _read_answer(self, approval: Approval, offered: Sequence[Rule]) -> Answer | None:
        takes_result = approval.kind == "unknown_outcome"
        if offered:
            what = _texts(offered) + " with any arguments" * (offered[0].pattern is None)
            note(
                f"Always allow {what}: in this [s]ession, or in this [p]roject. Or just this once,"
            )
        prompt = _PROMPT_IN_DOUBT if takes_result else _PROMPT
        while (line := await self._terminal.read_line(prompt)) is not None:
            word, _, remark = line.strip().partition(" ")
            word = word.lower().rstrip(",:")
            if word in ("y", "yes", "n", "no"):
                return Answer(word.startswith("y"), whoami(), remark.strip())
            if word in ("l", "later"):
                break
            # Only by itself: the rest of a message that was being typed must not grant a rule.
            if offered and not remark and word in (*_FOR_SESSION, *_FOR_PROJECT):
                self._remember(offered, for_project=word in _FOR_PROJECT)
                return _always(offered)
            if takes_result and word in ("r", "result"):
                try:
                    if (result := json_argument(remark, "the result")) is not None:
                        return Answer(False, whoami(), data=result)
                except ConfigError as error:
                    note(f'{error} For example: r "refund 8812"')
        return None

    def _remember(self, rules: Sequence[Rule], *, for_project: bool) -> None:
        if for_project:
            try:
                self._always.add_for_project(rules)
                return note(f"Saved in {FILE}. Delete its line there to be asked again.")
            except ConfigError as error:
                note(f"{error} The rule holds for this session only.")
        return self._always.add_for_session(rules)


def _always(rules: Sequence[Rule]) -> Answer:
    return Answer(True, whoami(), f"always allowed: {_texts(rules)}")


def _texts(rules: Sequence[Rule]) -> str:
    return ", ".join(rule.text for rule in rules)
