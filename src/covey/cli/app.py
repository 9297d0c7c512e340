"""The root command and its shortcuts, and the one place where errors become exit codes."""

import contextlib
import os
import signal
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import click

from covey import __version__
from covey.cli import (
    access,
    approvals,
    audit,
    batch,
    blackboard,
    chat,
    knowledge,
    mcp,
    memory,
    project,
    recorded,
    running,
    runs,
    scaling,
    serve,
    telemetry,
    trace,
    undo,
    users,
    waiting,
)
from covey.cli.completion import add_completions
from covey.cli.options import run_options
from covey.cli.output import (
    EXIT_FAILED,
    EXIT_USAGE,
    Stopped,
    note,
    prepare_streams,
    print_json,
    show_error,
    show_logs,
)
from covey.system.signals import STOP_SIGNALS, on_stop_signal

# These record no run, so they do without the trace exporter.
_UNTRACED_COMMANDS = (
    *("agents", "approvals", "audit", "backup", "blackboard", "cases", "check", "crashtest"),
    *("doctor", "export", "feedback", "forget", "grants", "graph", "init", "journal", "knowledge"),
    *("memory", "pools", "purge", "rekey", "replay", "revoke", "runs", "schema", "show", "spend"),
    *("steer", "tools", "triggers"),
)


class _Commands(click.Group):
    def resolve_command(self, context: click.Context, words: list[str]) -> Any:
        completing = context.resilient_parsing
        if (word := words[0]) not in self.commands and not (word.startswith("-") or completing):
            from difflib import get_close_matches

            close = get_close_matches(word, self.commands, n=1, cutoff=0.75)
            default_hint = "Run an agent with `covey run NAME`, or a prompt with `covey -p PROMPT`."
            hint = f'Did you mean "{close[0]}"?' if close else default_hint
            context.fail(f'unknown command "{word}". {hint}')
        return super().resolve_command(context, words)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExamples:\n  covey init loan\n  covey run NAME 'A task'\n"
    "  git diff | covey -p 'Review this'",
)
@click.option("-C", "folder", metavar="DIR", help="Work as if started in DIR.")
@click.option("-p", "--prompt", help="Run this prompt, with any piped text.")
@click.option("-a", "--agent", metavar="NAME", help="The agent for -p. Default: a general one.")
@click.option("--list-agents", is_flag=True, help="The same as `covey agents`.")
@click.option("--list-tools", is_flag=True, help="The same as `covey tools`.")
@run_options
@click.version_option(__version__, prog_name="covey", message="%(prog)s %(version)s")
@click.pass_context
def covey(
    context: click.Context,
    /,
    folder: str | None,
    prompt: str | None,
    agent: str | None,
    list_agents: bool,
    list_tools: bool,
    **options: Any,
) -> None:
    """Run teams of AI agents that survive crashes, wait for people and keep to a budget."""
    try:
        context.obj = Path.cwd()
    except FileNotFoundError:
        raise click.ClickException("the current folder no longer exists") from None
    if folder:
        _enter(Path(folder), create=context.invoked_subcommand == "init")
    if context.invoked_subcommand not in _UNTRACED_COMMANDS and not _has_flag("-h", "--help"):
        context.with_resource(telemetry.exporting())
    if command := context.invoked_subcommand:
        _refuse_misplaced_options(context, command)
    elif list_agents or list_tools:
        listing = project.agents if list_agents else project.tools
        context.exit(context.invoke(listing, as_json=options["as_json"]))
    elif prompt is None and agent is None and (sys.stdin is None or sys.stdin.isatty()):
        click.echo(context.get_help())
    else:
        context.exit(context.invoke(running.run, name=agent, prompt=prompt or "", **options))


for module in (
    *(access, approvals, audit, batch, blackboard, chat, knowledge, mcp, memory, project),
    *(recorded, running, runs, scaling, serve, trace, undo, users, waiting),
):
    for each in module.COMMANDS:
        covey.add_command(each)
add_completions(covey)


def execute() -> int:
    """Run the command in `sys.argv`, and return its exit code."""

    def stop(number: int) -> NoReturn:
        raise Stopped(number)

    prepare_streams()
    show_logs()
    try:
        on_stop_signal(stop)
        _require_utf8(sys.argv[1:])
        return int(covey.main(prog_name="covey", standalone_mode=False) or 0)
    except click.ClickException as error:
        if isinstance(error, click.UsageError) and error.ctx:
            note(f"{error.ctx.get_usage()}\nTry `{error.ctx.command_path} --help`.\n")
        return _fail("usage", error.format_message(), EXIT_USAGE)
    except (click.Abort, KeyboardInterrupt) as error:
        _print_empty_outcome("interrupted", None)
        cause = error.__cause__ if isinstance(error, click.Abort) else error
        return 128 + (cause.number if isinstance(cause, Stopped) else signal.SIGINT)
    except Exception as error:
        from covey.types.errors import ConfigError, CoveyError

        if isinstance(error, UnicodeEncodeError) and any(error.object in a for a in sys.argv):
            return _fail("usage", f"the argument {error.object!r} is not UTF-8", EXIT_USAGE)
        if not isinstance(error, CoveyError):
            raise
        code = EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILED
        return _fail(error.kind, str(error), code)
    finally:  # Only Python's own shutdown is left, where an exception would print a traceback.
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)


def _require_utf8(arguments: list[str]) -> None:
    """Only a file name may contain non-UTF-8 bytes, which would be stored as question marks."""
    for argument in arguments:
        is_file = any(map(os.path.lexists, (argument, argument.partition("=")[2])))
        if not is_file and any("\udc80" <= each <= "\udcff" for each in argument):
            raise click.ClickException(
                f"the argument {argument!r} is not UTF-8. Set the terminal or the script to UTF-8, "
                "or pipe the text in with --encoding, such as --encoding cp1252."
            )


def _fail(kind: str, message: str, code: int) -> int:
    show_error(message)
    _print_empty_outcome(None, {"kind": kind, "message": message})
    return code


def _print_empty_outcome(status: str | None, error: dict[str, str] | None) -> None:
    if _has_flag("--json"):
        from dataclasses import replace

        from covey.types.usage import NOTHING

        nothing = replace(NOTHING, cost_usd=None).to_json()
        outcome = {"run": None, "status": status, "result": None, "error": error}
        print_json(outcome | {"approvals": [], "waits": [], "usage": nothing})


def _enter(folder: Path, *, create: bool) -> None:
    try:
        if create:
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
        os.chdir(folder)
    except OSError as error:
        raise click.ClickException(f"-C {folder}: {error.strerror}") from None


def _has_flag(*flags: str) -> bool:
    """Reads the raw arguments, which may be invalid, or not parsed yet."""
    return any(word in flags for word in takewhile(lambda word: word != "--", sys.argv))


def _refuse_misplaced_options(context: click.Context, command: str) -> None:
    """Options before the subcommand would be silently ignored, even a budget."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source is click.core.ParameterSource.COMMANDLINE and option.name != "folder":
            raise click.UsageError(f"put {option.opts[-1]} after the command: covey {command} ...")
