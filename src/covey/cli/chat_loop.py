"""The loop of `covey chat`: reads lines, and runs each as a turn or as a slash command."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Awaitable, Iterator
from dataclasses import replace
from secrets import token_hex
from typing import Any

from covey.agents.general import GENERAL
from covey.agents.model import ModelAgent
from covey.cli.chat_commands import ChatCommands
from covey.cli.invocation import Invocation, print_result
from covey.cli.output import command, note, print_text, whoami
from covey.cli.stdin import EXITS, PROMPT, is_piped, piped_lines
from covey.execution.run_state import RunState
from covey.reports.conversation import runs_of
from covey.types.errors import ConfigError, CoveyError
from covey.types.outcome import Outcome, Question

POLL_SECONDS = 0.02


class ChatLoop:
    def __init__(self, invocation: Invocation, name: str | None, options: dict[str, Any]) -> None:
        """`name` is the agent as typed, and `options` are the keywords of each turn's run."""
        self._invocation, self._runtime = invocation, invocation.runtime
        self._name, self._agent, self._options = name, name or GENERAL.name, options
        self._session, self._user = options["session"], options["user"]
        invocation.agent_for(self._agent)
        self._commands = ChatCommands(invocation, self._agent, options)

    def run(self) -> int:
        """Chat until the input ends. Returns the exit code."""
        invocation = self._invocation
        earlier = invocation.wait(self._runtime.history(self._session, user=self._user))
        invocation.open_editor(self._user, self._commands.descriptions)
        place = f", at turn {len(earlier) + 1}" if earlier else ""
        hint = "" if is_piped() else ". Type /help for commands."
        note(f"Conversation {self._session}{place}{hint}")
        if question := self._open_question():  # The first line will answer it.
            print_text(str(question))
        has_begun, code = bool(earlier), 0
        try:
            for line in _lines(invocation):
                prompt = self._prompt(line)
                if invocation.stop_signal == signal.SIGTERM:
                    return 128 + signal.SIGTERM
                if self._commands.has_exited:
                    break
                if prompt is None:
                    continue
                outcome = self._show(self._begin(self._undo_notice() + prompt))
                has_begun = True
                while (next_turn := outcome.next_turn) and not invocation.stop_signal:
                    outcome = self._show(self._steered(next_turn, self._runtime.resume(next_turn)))
                if invocation.stop_signal == signal.SIGTERM:
                    return 128 + signal.SIGTERM
                # A person can see what went wrong and type on. A script's next line cannot.
                code = invocation.exit_code(outcome) if is_piped() else 0
                if code and not _asks_user(outcome):
                    break
        finally:
            if has_begun:
                name = [self._name] if self._name else []
                user = ["--user", self._user] if self._user else []
                note(f"Go on with: {command('chat', *name, '--session', self._session, *user)}")
        return code

    def _prompt(self, line: str) -> str | None:
        """The prompt that the agent gets for a line, or None if the line starts no turn."""
        if not self._commands.is_command(line):
            return line.lstrip()
        try:
            return self._commands.run(line)
        except CoveyError as error:
            if is_piped():
                raise
            note(f"error: {error}")
            return None

    def _undo_notice(self) -> str:
        """A model's history still shows undone calls. Code, and a question, get the bare line."""
        if not self._commands.undone:
            return ""
        is_model = isinstance(self._invocation.services.agent(self._agent), ModelAgent)
        if not is_model or self._open_question():
            return ""
        undone, self._commands.undone = self._commands.undone, []
        return "".join(
            f'[The user undid the turn "{each.title}". Its changes to files, and its other effects '
            "that have an undo, were taken back.]\n\n"
            for each in undone
        )

    def _open_question(self) -> Question | None:
        wait, store = self._invocation.wait, self._invocation.services.store
        runs = [each.run for each in wait(runs_of(store, self._session, self._user))]
        waits = wait(store.open_waits(runs))
        return next((e.question for run in reversed(runs) for e in waits[run] if e.question), None)

    def _show(self, turn: Awaitable[Outcome]) -> Outcome:
        outcome = self._invocation.execute(turn, keep_tree=False)
        print_result(outcome)
        others = [each for each in outcome.waits if not each.question]
        self._invocation.explain(replace(outcome, waits=others))
        if _asks_user(outcome):
            print_text(str(outcome.questions[0]))
        return outcome

    async def _begin(self, prompt: str) -> Outcome:
        if not self._invocation.editor:
            outcome: Outcome = await self._runtime.run(self._agent, prompt, **self._options)
            return outcome
        handle = await self._runtime.start(self._agent, prompt, **self._options)
        return await self._steered(handle.id, handle)

    async def _steered(self, run: str, work: Awaitable[Outcome]) -> Outcome:
        """At a terminal, a typed line steers the turn, or else stays queued as the next turn."""
        if not (editor := self._invocation.editor):
            return await work
        lines, sent, turn = editor.lines, dict[str, str](), asyncio.ensure_future(work)
        with contextlib.suppress(CoveyError):  # The run has ended, so the line is the next turn.
            while not (turn.done() or self._invocation.stop_signal):
                # Commands wait for the end of the turn.
                if line := next((e for e in lines if not self._commands.is_command(e)), None):
                    id = token_hex(8)
                    await self._runtime.steer(run, line.strip(), id=id, by=whoami())
                    lines.remove(line)
                    sent[id] = line
                    note(_echo(line))
                else:
                    await asyncio.wait([turn], timeout=POLL_SECONDS)
        outcome = await turn
        # A chat resumes no run that has stopped, so what its model has not read is sent again.
        if sent and outcome.status not in ("completed", "waiting", "running"):
            state = RunState(await self._runtime.events(run))
            read = state.steering_ids - state.unread_steering.keys()
            lines.extendleft(line for id, line in reversed(sent.items()) if id not in read)
        return outcome


def _asks_user(outcome: Outcome) -> bool:
    return outcome.status == "waiting" and bool(outcome.questions)


def _lines(invocation: Invocation) -> Iterator[str]:
    if sys.stdin is None:
        return
    max_size = invocation.services.config.settings.limits.input_bytes
    for line in _typed_lines(invocation) if sys.stdin.isatty() else piped_lines(max_size + 1):
        if len(line) > max_size:  # It may have been cut, and could fit without its spaces.
            raise ConfigError(
                f"a line is over the limit of {max_size:,} bytes (limits.input_bytes)"
            )
        if line.strip():
            yield line.rstrip()


def _typed_lines(invocation: Invocation) -> Iterator[str]:
    while editor := invocation.editor:
        if (line := invocation.wait(editor.next_line())) is None:
            raise KeyboardInterrupt
        if line not in EXITS:
            note(_echo(line))
        yield line
    try:
        while True:  # `input` would write the prompt among the results.
            print(PROMPT, end="", file=sys.stderr, flush=True)
            yield input()
    except EOFError:
        note("")
    except KeyboardInterrupt:
        note("")
        raise


def _echo(line: str) -> str:
    return PROMPT + line.replace("\n", "\n" + " " * len(PROMPT))
