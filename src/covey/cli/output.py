"""Results go to stdout, and everything else to stderr."""

import contextlib
import getpass
import io
import json
import logging
import os
import re
import shlex
import sys
import textwrap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

if TYPE_CHECKING:
    from covey.types.outcome import Approval
    from covey.types.secrets import Secrets
    from covey.types.usage import Usage

EXIT_FAILED = 1
EXIT_USAGE = 2

# Control characters other than tab and newline, and characters that reorder text.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_masks: list[Callable[[str], str]] = []


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM outside a run. Cleanup for `KeyboardInterrupt` thus covers both signals."""

    def __init__(self, number: int) -> None:
        self.number = number


def prepare_streams() -> None:
    """Pipes carry UTF-8 whatever the locale, and no character is ever fatal."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


@contextlib.contextmanager
def stdout_diverted() -> Iterator[None]:
    """Send stdout to stderr, so that project code and child processes cannot pollute the result."""
    with contextlib.ExitStack() as stack:
        if sys.stdout and sys.stderr:
            saved_stdout = os.dup(1)
            stack.callback(os.close, saved_stdout)
            stack.callback(os.dup2, saved_stdout, 1)
            os.dup2(2, 1)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def printable(text: str) -> str:
    """Escape control characters, so that text from models and tools cannot control a terminal."""
    text = text.replace("\r\n", "\n")
    return _UNSAFE.sub(lambda found: f"\\u{ord(found.group()):04x}", text)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def print_text(text: str) -> None:
    """Print a result: escaped on a terminal, and unescaped into a pipe."""
    _write(sys.stdout, printable(text) if is_terminal(sys.stdout) else text)


def print_diff(diff: str, *, margin: str = "", to_stderr: bool = False) -> None:
    """Print a unified diff: coloured and escaped on a terminal, and unchanged into a pipe."""
    stream = sys.stderr if to_stderr else sys.stdout
    if not is_terminal(stream):
        return _write(stream, diff)
    has_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    shown = []
    for line in masked(diff).removesuffix("\n").split("\n"):
        colour, text = _DIFF_COLOURS.get(line[:1]), printable(line)
        shown.append(margin + (click.style(text, fg=colour) if colour and has_colour else text))
    return _write(stream, "\n".join(shown))


def print_value(value: object) -> None:
    print_text(value if isinstance(value, str) else pretty(value))


def print_json(data: object) -> None:
    _write(sys.stdout, pretty(data))


def pretty(data: object) -> str:
    return printable(json.dumps(data, indent=2, ensure_ascii=False))


def note(text: str) -> None:
    _write(sys.stderr, printable(text))


def mask_output(secrets: "Secrets") -> None:
    """Redact these secrets from all later output, which ends up on screens and in logs."""
    _masks.append(secrets.redact)


def masked(text: str) -> str:
    """Redact secrets, as for all output. Call this before truncating, or half a secret may show."""
    for mask in _masks:
        text = mask(text)
    return text


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    text = masked(text)
    try:
        stream.write(text if text.endswith("\n") else f"{text}\n")
        stream.flush()
    except OSError as error:
        # Or Python would complain again when it flushes the stream on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            note(f"error: cannot write the output: {error.strerror}")
            sys.exit(EXIT_FAILED)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if is_terminal(sys.stdout):
        # Only the last column is ever cut: the others hold names to copy.
        max_width = max(
            os.get_terminal_size().columns or 80, sum(widths[:-1]) + 2 * len(widths) + 8
        )
        lines = [line if len(line) <= max_width else f"{line[: max_width - 1]}…" for line in lines]
    print_text("\n".join(lines))


def command(*words: str) -> str:
    """A `covey` command line to suggest to the user, with the same -C as the current command."""
    context = click.get_current_context().find_root()
    folder = context.params.get("folder")
    return shlex.join(["covey", *(["-C", folder] if folder else []), *words])


def located(name: str) -> Path:
    """Find a file argument in the -C folder, or else in the folder where the command was typed."""
    # `Path.exists` raises for a name that is too long.
    typed: Path = click.get_current_context().find_root().obj / name
    return typed if not os.path.exists(name) and os.path.exists(typed) else Path(name)  # noqa: PTH110


def seconds(duration: float) -> str:
    if duration < 60:
        return f"{duration:.1f}s"
    size, unit = next((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "m")) if duration >= s)
    return (
        f"{duration / size:.0f}{unit}" if duration >= 10 * size else f"{duration / size:.1f}{unit}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def comma_separated(*parts: str | None) -> str:
    """Empty parts are left out."""
    return ", ".join(filter(None, parts))


def cost(usage: "Usage") -> str:
    from covey.types.usage import dollars

    return "unknown" if usage.cost_usd is None else dollars(usage.cost_usd)


def spending(usage: "Usage") -> str:
    """Such as "1,200 tokens (800 cached), $0.0031 (saved $0.0014)"; empty if nothing was used."""
    from covey.types.usage import dollars

    if not usage.tokens:
        return ""
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    paid = "cost unknown" if usage.cost_usd is None else dollars(usage.cost_usd)
    saved = f" (saved {dollars(usage.saved_usd)})" if usage.saved_usd > 0 else ""
    return f"{usage.tokens:,} tokens{cached}, {paid}{saved}"


class _StderrHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.latest: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.latest.append(record.getMessage())
        note(f"{record.levelname.lower()}: {record.getMessage()}")


_log_handler = _StderrHandler()


def show_logs() -> None:
    logger = logging.getLogger("covey")
    logger.addHandler(_log_handler)
    logger.propagate = False


def show_error(message: str) -> None:
    """A broken file is a warning when it is loaded, and an error if it turns out to be needed."""
    if message in _log_handler.latest:
        message = f"nothing ran, because of the mistake above, in {message.partition(':')[0]}"
    note(f"error: {message}")


def json_argument(text: str | None, flag: str) -> Any:
    from covey.project.source import parse_json
    from covey.types.errors import ConfigError
    from covey.types.values import decode_exact

    if text is None:
        return None
    try:
        return decode_exact(text)
    except ValueError as error:
        parse_json(text, flag)  # Raises with better advice for the common mistakes.
        raise ConfigError(f"{flag}: not valid JSON: {error}") from None


def whoami() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None


def question_text(question: str) -> str:
    """Each later line gets a margin, so that it cannot pass for data or for another approval."""
    from covey.types.values import tidy_lines

    return "\n  | ".join(tidy_lines(question))


def describe_approval(approval: "Approval", user: str | None = None) -> str:
    """The question with all of its data: nobody should approve what they cannot see."""
    from covey.types.outcome import iso

    lines = [f"{approval.id}  {approval.agent} asks: {question_text(approval.question)}"]
    if approval.data not in (None, {}):
        lines.append(textwrap.indent(pretty(approval.data), "  "))
    expiry = f", expires {iso(approval.expires_at)}" if approval.expires_at else ""
    # A name stays on its line, so that it cannot pass for another approval.
    whose = f", user {' '.join(user.split())}" if user else ""
    return "\n".join([*lines, f"  run {approval.run}, step {approval.step}{whose}{expiry}"])
