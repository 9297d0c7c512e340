"""A command that runs something: its runtime, its display, its signals and its report."""

import asyncio
import contextlib
import os
import signal
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from covey.cli.loading import load
from covey.cli.output import (
    Stopped,
    comma_separated,
    command,
    describe_approval,
    is_terminal,
    note,
    print_json,
    print_value,
    spending,
    stdout_diverted,
)
from covey.cli.progress import Progress
from covey.cli.stdin import Escaped, can_ask
from covey.execution.run_state import RunState
from covey.runtime.commands import Resume, Start
from covey.runtime.runtime import manager_of
from covey.system.signals import on_stop_signal
from covey.types import events as ev
from covey.types.errors import CoveyError, Failure
from covey.types.outcome import Answer, Approval, Detour, Outcome
from covey.types.values import displayed
from covey.workflows.patterns.supervisor.pattern import answer_in

if TYPE_CHECKING:
    from covey.cli.approver import TerminalApprover
    from covey.cli.bar import Bar
    from covey.cli.editor import Editor
    from covey.cli.terminal import Terminal

T = TypeVar("T")

MAX_DETOURS_SHOWN = MAX_WAITS_SHOWN = 20
EXIT_CODES = {"completed": 0, "failed": 1, "waiting": 3, "rejected": 4, "cancelled": 5}


class Invocation:
    def __init__(
        self, options: Mapping[str, Any] | None = None, *, shows_progress: bool = True
    ) -> None:
        """`options` are the command's flags, if it takes those of a run."""
        options = options or {}
        self.as_json: bool = options.get("as_json", False)
        self.detached: bool = options.get("detach", False)
        self.assumes_yes: bool = options.get("yes", False)
        self._verbose: bool = options.get("verbose", False)
        self._progress = Progress(verbose=self._verbose)
        self._terminal: Terminal | None = None
        if shows_progress and is_terminal(sys.stderr):
            from covey.cli import terminal

            self._terminal = terminal.Terminal(self._progress)
        self._display: Terminal | Bar | None = self._terminal
        self._is_batch = False
        self._approver: TerminalApprover | None = None
        self.editor: Editor | None = None
        ask = self._ask if self._terminal and can_ask() else None
        self.runtime = load(yes=self.assumes_yes, on_approval=ask, detach=self.detached)
        self._stop_progress: Callable[[], None] = lambda: None
        if self._terminal or self._verbose:
            self._stop_progress = self.runtime.subscribe(self._progress)
        self.stop_signal: int | None = None
        self.runtime.subscribe(self._interrupt_if_signalled)
        self._runner = asyncio.Runner()
        self.manager = self.wait(manager_of(self.runtime))
        self.services = self.manager.services

    async def _ask(self, approval: Approval) -> Answer | None:
        assert self._terminal is not None
        if self._is_batch:
            return None
        if self._approver is None:
            from covey.cli import approver

            config = self.services.config
            self._approver = approver.TerminalApprover(self._terminal, config, self._stop_turn)
            self.runtime.subscribe(self._approver.on_event)
        return await self._approver.ask(approval)

    def open_editor(self, user: str | None, commands: Callable[[], Mapping[str, str]]) -> None:
        """Set `editor`, if there is a terminal that can show one."""
        is_capable = sys.platform != "win32" and os.environ.get("TERM") not in ("dumb", "unknown")
        if self._terminal and can_ask() and is_capable:
            from covey.cli import editor, history

            self.editor = editor.Editor(history.history_for(self.services.config, user), commands)
            self.editor.on_escape, self._terminal.editor = self._stop_turn, self.editor

    def confirm(self, prompt: str) -> bool:
        """Ask for a yes, between runs. Without a terminal, the answer is no."""
        if not (self._terminal and can_ask()):
            return False
        self._terminal.discard_typed()
        try:
            line = self.wait(self._terminal.read_line(prompt))
        except Escaped:
            return False
        return (line or "").strip().lower() in ("y", "yes")

    def _stop_turn(self) -> None:
        """Like a first Ctrl-C, however often it is called: a second would cut effects short."""
        if not self.stop_signal:
            self.stop_signal = signal.SIGINT
            self.runtime.interrupt()

    def prepare_for_batch(self) -> None:
        """Set up for a batch: show a bar in place of the tree, and never block on a prompt."""
        self._is_batch = True
        self._stop_progress()
        if self._verbose:
            self.runtime.subscribe(_log_of_each_run())
        if self._terminal:
            from covey.cli import bar

            self._display = progress_bar = bar.Bar()
            self.runtime.subscribe(progress_bar)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A signal now must not cut short the closing that stops child processes.
        with self._signals(), self._runner:
            self._runner.run(self.runtime.aclose())

    def wait(self, work: Awaitable[T]) -> T:
        async def result() -> T:
            return await work

        return self._runner.run(result())

    def quietly(self, work: Awaitable[T]) -> T:
        """Like `wait`, for work that runs the project's code, whose output goes to stderr."""
        with stdout_diverted():
            return self.wait(work)

    def agent_for(self, typed: str) -> str:
        """Resolve `typed` to an agent's full name. Raises if there is no such agent."""
        self.services.agent(name := self.services.registry.entry(typed))
        return name

    def recorded_state(self, run: str) -> RunState:
        return RunState(self.wait(self.services.store.verified_events(run)))

    def has_run(self, run: str | None) -> bool:
        return run is not None and bool(self.wait(self.runtime.runs(run)))

    def execute(self, work: Awaitable[T], *, keep_tree: bool = True) -> T:
        """Wait for a run with the display on. Ctrl-C and SIGTERM interrupt it."""

        async def watched() -> T:
            async with contextlib.AsyncExitStack() as stack:
                if self._display:
                    await stack.enter_async_context(self._display.showing(keep=keep_tree))
                return await work

        self.stop_signal = None
        with self._signals():
            try:
                return self.quietly(watched())
            except CoveyError:
                # Such as while waiting for another process to release the run.
                if self.stop_signal:
                    raise Stopped(self.stop_signal) from None
                raise

    async def start_or_resume(self, command: Start | Resume) -> Outcome:
        if isinstance(command, Start):
            return await (await self.manager.start(command)).outcome()
        return await self.manager.runner_for(command).outcome()

    def finish(self, work: Awaitable[Outcome]) -> int:
        """Execute a run, report its outcome, and return the exit code."""
        code = self.report(outcome := self.execute(work))
        while outcome.next_turn:  # A steering message came too late for the run.
            code = self.report(outcome := self.execute(self.runtime.resume(outcome.next_turn)))
        return code

    def report(self, outcome: Outcome) -> int:
        if self.as_json:
            print_json(outcome.to_json())
        elif outcome.status == "running" and self.detached:
            print_value(outcome.run)
        else:
            print_result(outcome)
        self.explain(outcome)
        if self._terminal or self._verbose:
            note(comma_separated(f"run {outcome.run} {outcome.status}", spending(outcome.usage)))
        return self.exit_code(outcome)

    def exit_code(self, outcome: Outcome) -> int:
        if outcome.status == "running" and self.detached:
            return 0
        return EXIT_CODES.get(outcome.status, 128 + (self.stop_signal or signal.SIGINT))

    def explain(self, outcome: Outcome) -> None:
        """Say why a run did not complete, and which command continues it."""
        resume = command("resume", outcome.run, *["--yes"] * self.assumes_yes)
        for detour in outcome.detours[:MAX_DETOURS_SHOWN]:
            note(_describe_detour(detour))
        if (more := len(outcome.detours) - MAX_DETOURS_SHOWN) > 0:
            note(f"and {more} more: {command('audit', outcome.run)}")
        if outcome.status == "waiting":
            for approval in outcome.approvals:
                note(describe_approval(approval))
                if approval.needs_person and self.assumes_yes:
                    note("  Only a person can answer this question:")
                note(_ways_to_answer(approval))
            self._explain_waits(outcome)
        elif outcome.status == "interrupted":
            note(f"Interrupted. Go on with: {resume}")
        elif outcome.status == "running":
            stop = command("cancel", outcome.run)
            note(f"It goes on in the cluster. Wait for it with: {resume}\nEnd it with: {stop}")
        elif outcome.error:
            note(f"{outcome.status}: {outcome.error}")
        if outcome.undo:
            self.explain_undo(outcome.undo)
        elif outcome.status == "failed" and outcome.error and outcome.error.kind != "changed":
            if outcome.result is not None:
                note(f"The work so far is kept: {command('show', outcome.run)}")
            elif outcome.error.kind == "error":
                note(f"See where it failed: {command('show', outcome.run)}")
            note(f"Go on with: {resume}{_LIMIT_FLAGS.get(outcome.error.kind, '')}")
            if _is_mistake_in_workflow(outcome.error):
                fork = command("fork", outcome.run, "--from", "STEP")
                note(f"A resume ignores edits to a workflow's file. To use an edit: {fork}")

    def _explain_waits(self, outcome: Outcome) -> None:
        for wait in [each for each in outcome.waits if each.kind != "approval"][:MAX_WAITS_SHOWN]:
            if wait.question:
                note(str(wait.question))
                note(f"  {command('answer', outcome.run)} TEXT")
                continue
            note(f"{wait.step} waits for {wait}.")
            if wait.kind == "signal" and not self._is_batch:
                note(f"  {command('signal', outcome.run, wait.name)} --data JSON")
        has_deadline = any(each.until for each in outcome.waits)
        if has_deadline and not self.wait(self.services.store.watchers.is_any_alive()):
            watcher = "covey worker" if self.services.cluster else "covey serve"
            note(
                f"Nothing is watching this journal to wake the run on time. Start `{watcher}`, "
                "or run `covey tick` every minute."
            )

    def explain_undo(self, undo: str) -> None:
        _, last = self.wait(self.services.store.ends(undo)) or (None, None)
        outcome = last.outcome if isinstance(last, ev.RunEnded) else Outcome(undo, "interrupted")
        if outcome.status != "completed":
            note(f"Its undo, run {undo}, is {outcome.status}.")
            return self.explain(outcome)
        counts = Counter(
            each["status"].replace("no_undo", "with no undo") for each in outcome.result
        )
        summary = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"
        return note(f"Its effects: {summary}. See: {command('show', undo)}")

    def _interrupt_if_signalled(self, event: ev.Event) -> None:
        """Interrupt a run as it starts, if a signal arrived before there was a run to interrupt."""
        if self.stop_signal and isinstance(event, ev.RunStarted | ev.RunResumed):
            self._runner.get_loop().call_soon(self.runtime.interrupt)

    @contextlib.contextmanager
    def _signals(self) -> Iterator[None]:
        loop = self._runner.get_loop()

        def stop(number: int) -> None:
            if self.stop_signal and self.editor:  # The next signal may exit at once.
                self.editor.restore_terminal()
            # A chat goes on after Escape or Ctrl-C, but must end for a SIGTERM that follows.
            self.stop_signal = (
                number if number == signal.SIGTERM and self.editor else self.stop_signal or number
            )
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.runtime.interrupt)

        restore = on_stop_signal(stop)
        try:
            yield
        finally:
            restore()


def _describe_detour(detour: Detour) -> str:
    action = detour.action.replace("_", " ") + f" to {detour.to}" * bool(detour.to)
    if detour.action == "failed":  # The bare word reads as if the run had failed.
        action = "failed, and was left out"
    return f"{detour.step}: {action}: {detour.reason}"


def _is_mistake_in_workflow(error: Failure) -> bool:
    """An error in the run's own `--reject-if` does not count, since a resume can correct it."""
    return error.kind in ("condition", "no_route") and not error.message.startswith("reject_if: ")


_LIMIT_FLAGS = {
    "budget": " [--budget-usd N] [--budget-tokens N]",
    "iterations": " --iterations N",
    "depth": " --depth N",
    "timeout": " [--timeout SECONDS]",
}


def _ways_to_answer(approval: Approval) -> str:
    yes, no = command("approve", approval.id), command("reject", approval.id)
    with_result = [f"{no} --data RESULT"] * (approval.kind == "unknown_outcome")
    return "\n".join(f"  {each}" for each in (yes, *with_result, no))


def _log_of_each_run() -> Callable[[ev.Event], None]:
    logs: dict[str, Progress] = {}

    def log(event: ev.Event) -> None:
        logs.setdefault(event.run, Progress(verbose=True))(event)
        if isinstance(event, ev.RunEnded):
            del logs[event.run]

    return log


def print_result(outcome: Outcome) -> None:
    """Partial work is not printed, since a pipeline could take it for the answer."""
    if outcome.result is not None and outcome.status in ("completed", "rejected"):
        print_value(answer_in(displayed(outcome.result)))
        for each in outcome.citations:
            note(comma_separated(f"[{each.id}] {each.source}", each.location))
