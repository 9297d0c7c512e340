"""`covey chat`: a conversation, a line to a turn."""

import contextlib
import sys
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

import click

from covey.cli.options import given_options, terms_options
from covey.cli.output import command, is_terminal, note, print_text, whoami

if TYPE_CHECKING:
    from covey.cli.invocation import Invocation
    from covey.cli.keyboard import Keyboard
    from covey.types.outcome import Outcome

EXITS = ("/exit", "/quit")
POLL_SECONDS = 0.02


@click.command(epilog="\b\nExample:\n  covey chat support --session ticket-9")
@click.argument("name", required=False)
@click.option("--session", metavar="ID", help="Continue this conversation. Default: a new one.")
@click.option("--user", help="Whose conversation this is.")
@terms_options
def chat(name: str | None, session: str | None, user: str | None, **options: Any) -> int:
    """Talk to an agent. Each line is a turn, and Ctrl-D or /exit ends it."""
    import signal
    from secrets import token_hex

    from covey.agents.general import GENERAL
    from covey.cli.invocation import Invocation
    from covey.cli.stdin import is_piped

    session = session or f"chat-{token_hex(4)}"
    again = [*filter(None, [name]), "--session", session, *(["--user", user] if user else [])]
    given = {"session": session, "user": user, **given_options(options)}
    with Invocation(options) as invocation:
        invocation.agent_for(agent := name or GENERAL.name)
        earlier = invocation.wait(invocation.runtime.history(session, user=user))
        note(f"Conversation {session}" + f", at turn {len(earlier) + 1}" * bool(earlier))
        _repeat_question(invocation, [each.run for each in earlier])
        turns, has_begun, code = _Turns(invocation), bool(earlier), 0
        max_size = invocation.services.config.settings.limits.input_bytes
        try:
            for line in _lines(max_size, turns.keyboard):
                if (prompt := _prompt(invocation, line)) is None:
                    continue
                outcome = turns.show(turns.begin(agent, prompt, given))
                has_begun = True
                while outcome.next_turn and not invocation.signal:
                    outcome = turns.show(turns.follow(outcome.next_turn))
                if invocation.signal == signal.SIGTERM:
                    return 128 + signal.SIGTERM
                # A person can see what went wrong and type on. A script's next line cannot.
                code = invocation.exit_code(outcome) if is_piped() else 0
                if code and not _asks(outcome):
                    break
        finally:
            if has_begun:
                note(f"Go on with: {command('chat', *again)}")
    return code


class _Turns:
    """At a terminal, a typed line steers the turn, or else stays in line to be the next."""

    def __init__(self, invocation: "Invocation") -> None:
        self._invocation, self._runtime = invocation, invocation.runtime
        self.keyboard = invocation.use_keyboard()

    def show(self, turn: Awaitable["Outcome"]) -> "Outcome":
        from dataclasses import replace

        from covey.cli.invocation import print_result

        outcome = self._invocation.execute(turn, keep_tree=False)
        print_result(outcome)
        others = [each for each in outcome.waits if not each.question]
        self._invocation.explain(replace(outcome, waits=others))
        if _asks(outcome):
            print_text(str(outcome.questions[0]))
        return outcome

    async def begin(self, agent: str, line: str, options: dict[str, Any]) -> "Outcome":
        if not self.keyboard:
            outcome: Outcome = await self._runtime.run(agent, line, **options)
            return outcome
        handle = await self._runtime.start(agent, line, **options)
        return await self._steered(handle.id, handle)

    async def follow(self, run: str) -> "Outcome":
        return await self._steered(run, self._runtime.resume(run))

    async def _steered(self, run: str, work: Awaitable["Outcome"]) -> "Outcome":
        import asyncio
        from secrets import token_hex

        from covey.execution.run_state import RunState
        from covey.types.errors import CoveyError

        if not self.keyboard:
            return await work
        lines, sent, turn = self.keyboard.lines, dict[str, str](), asyncio.ensure_future(work)
        with contextlib.suppress(CoveyError):  # The run has ended, so the line is the next turn.
            while not turn.done():
                if lines and lines[0] not in EXITS:
                    await self._runtime.steer(run, lines[0], id=(id := token_hex(8)), by=whoami())
                    sent[id] = lines.popleft()
                    self._invocation.tell(f"> {sent[id]}")
                else:
                    await asyncio.wait([turn], timeout=POLL_SECONDS)
        outcome = await turn
        # A chat resumes no run that has stopped, so what its model has not read is sent again.
        if sent and outcome.status not in ("completed", "waiting", "running"):
            state = RunState(await self._runtime.events(run))
            read = state.steering_ids - state.unread_steering.keys()
            lines.extendleft(line for id, line in reversed(sent.items()) if id not in read)
        return outcome


def _prompt(invocation: "Invocation", line: str) -> str | None:
    """The line, or the prompt of the project's slash command. None if that cannot be used."""
    from covey.cli.stdin import is_piped
    from covey.types.errors import ConfigError

    try:
        prompt = invocation.wait(invocation.services.project_instructions.expand_command(line))
    except ConfigError as error:
        if is_piped():
            raise
        note(str(error))
        return None
    return line if prompt is None else prompt


def _asks(outcome: "Outcome") -> bool:
    return outcome.status == "waiting" and bool(outcome.questions)


def _repeat_question(invocation: "Invocation", runs: list[str]) -> None:
    """The first line will answer a question that was left open."""
    waits = invocation.wait(invocation.services.store.open_waits(runs))
    asked = (each.question for run in reversed(runs) for each in waits[run] if each.question)
    if question := next(asked, None):
        print_text(str(question))


def _lines(max_size: int, keyboard: "Keyboard | None") -> Iterator[str]:
    """The turns of a chat. A line over `max_size` is cut just past it, so the run refuses it."""
    from covey.cli.stdin import piped_lines

    if sys.stdin is None:
        return
    typed = iter(lambda: _typed(keyboard), "")
    for line in typed if sys.stdin.isatty() else piped_lines(max_size + 1):
        if line.strip() in EXITS:
            return
        if line.strip():
            yield line if len(line) > max_size else line.strip()


def _typed(keyboard: "Keyboard | None") -> str:
    """The next line, including its newline. Returns "" for Ctrl-D."""
    draft = ""
    if keyboard and keyboard.lines:
        note(f"> {keyboard.lines[0]}")
        return keyboard.lines.popleft() + "\n"
    if keyboard:
        draft, keyboard.draft = keyboard.draft, ""
    try:
        return _input(draft) + "\n"
    except EOFError:
        note("")
        return ""
    except KeyboardInterrupt:
        note("")
        raise


def _input(draft: str) -> str:
    """Read a line that starts with `draft`."""
    if not is_terminal(sys.stdout):  # `input` would write the prompt among the results.
        print(f"> {draft}", end="", file=sys.stderr, flush=True)
        return draft + input()
    with contextlib.suppress(ImportError):
        import readline  # Gives `input` editing and history.

        if sys.platform != "win32" and "libedit" not in (readline.__doc__ or ""):
            readline.set_startup_hook(lambda: readline.insert_text(draft))
            return input("> ")
    return draft + input(f"> {draft}")


COMMANDS = (chat,)
