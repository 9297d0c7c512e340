"""`covey chat`: a conversation, a line to a turn."""

import contextlib
import sys
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

import click

from covey.cli.options import given_options, terms_options
from covey.cli.output import command, note, print_text, whoami

if TYPE_CHECKING:
    from covey.cli.chat_commands import ChatCommands
    from covey.cli.invocation import Invocation
    from covey.types.outcome import Outcome, Question

POLL_SECONDS = 0.02


@click.command(epilog="\b\nExample:\n  covey chat support --session ticket-9")
@click.argument("name", required=False)
@click.option("--session", metavar="ID", help="Continue this conversation. Default: a new one.")
@click.option("--user", help="Whose conversation this is.")
@terms_options
def chat(name: str | None, session: str | None, user: str | None, **options: Any) -> int:
    """Talk to an agent. Each line is a turn, /help lists commands, and Ctrl-D ends it."""
    import signal
    from secrets import token_hex

    from covey.agents.general import GENERAL
    from covey.cli.chat_commands import ChatCommands
    from covey.cli.invocation import Invocation
    from covey.cli.stdin import is_piped

    session = session or f"chat-{token_hex(4)}"
    again = [*filter(None, [name]), "--session", session, *(["--user", user] if user else [])]
    given = {"session": session, "user": user, **given_options(options)}
    with Invocation(options) as invocation:
        invocation.agent_for(agent := name or GENERAL.name)
        earlier = invocation.wait(invocation.runtime.history(session, user=user))
        commands = ChatCommands(invocation, agent, given)
        invocation.open_editor(user, commands.descriptions)
        place = f", at turn {len(earlier) + 1}" * bool(earlier)
        note(f"Conversation {session}{place}" + ". Type /help for commands." * (not is_piped()))
        if question := _open_question(invocation, given):  # The first line will answer it.
            print_text(str(question))
        turns, has_begun, code = _Turns(invocation, commands), bool(earlier), 0
        try:
            for line in _lines(invocation):
                prompt = _prompt(commands, line)
                if invocation.signal == signal.SIGTERM:
                    return 128 + signal.SIGTERM
                if commands.has_exited:
                    break
                if prompt is None:
                    continue
                prompt = _undo_notice(invocation, commands, agent, given) + prompt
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

    def __init__(self, invocation: "Invocation", commands: "ChatCommands") -> None:
        self._invocation, self._runtime = invocation, invocation.runtime
        self._editor, self._commands = invocation.editor, commands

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
        if not self._editor:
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

        if not self._editor:
            return await work
        lines, sent, turn = self._editor.lines, dict[str, str](), asyncio.ensure_future(work)
        with contextlib.suppress(CoveyError):  # The run has ended, so the line is the next turn.
            while not (turn.done() or self._invocation.signal):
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


def _prompt(commands: "ChatCommands", line: str) -> str | None:
    """What the agent gets for a line. None if it gets nothing."""
    from covey.cli.stdin import is_piped
    from covey.types.errors import CoveyError

    if not commands.is_command(line):
        return line.lstrip()
    try:
        return commands.run(line)
    except CoveyError as error:
        if is_piped():
            raise
        note(f"error: {error}")
        return None


def _undo_notice(
    invocation: "Invocation", commands: "ChatCommands", agent: str, options: dict[str, Any]
) -> str:
    """A model's history still shows the undone calls. Code, and a question, get the bare line."""
    from covey.agents.model import ModelAgent

    if not (commands.undone and isinstance(invocation.services.agent(agent), ModelAgent)):
        return ""
    if _open_question(invocation, options):
        return ""
    undone, commands.undone = commands.undone, []
    return "".join(
        f'[The user undid the turn "{each.title}". Its changes to files, and its other effects '
        "that have an undo, were taken back.]\n\n"
        for each in undone
    )


def _asks(outcome: "Outcome") -> bool:
    return outcome.status == "waiting" and bool(outcome.questions)


def _open_question(invocation: "Invocation", options: dict[str, Any]) -> "Question | None":
    from covey.reports.conversation import runs_of

    store = invocation.services.store
    runs = [e.run for e in invocation.wait(runs_of(store, options["session"], options["user"]))]
    waits = invocation.wait(store.open_waits(runs))
    return next((e.question for run in reversed(runs) for e in waits[run] if e.question), None)


def _lines(invocation: "Invocation") -> Iterator[str]:
    from covey.cli.stdin import piped_lines
    from covey.types.errors import ConfigError

    if sys.stdin is None:
        return
    max_size = invocation.services.config.settings.limits.input_bytes
    for line in _typed(invocation) if sys.stdin.isatty() else piped_lines(max_size + 1):
        if len(line) > max_size:  # It may have been cut, and could fit without its spaces.
            raise ConfigError(
                f"a line is over the limit of {max_size:,} bytes (limits.input_bytes)"
            )
        if line.strip():
            yield line.rstrip()


def _typed(invocation: "Invocation") -> Iterator[str]:
    from covey.cli.stdin import EXITS, PROMPT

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
    from covey.cli.stdin import PROMPT

    return PROMPT + line.replace("\n", "\n" + " " * len(PROMPT))


COMMANDS = (chat,)
