"""A run as one file of JSON Lines: a header, then its events."""

import os
from collections.abc import Sequence
from pathlib import Path

from covey.journal.codec import body, event_from
from covey.journal.schema import FORMAT
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.text import decode_text
from covey.types.values import decode, encode


def write_run(events: Sequence[ev.Event], path: str | os.PathLike[str]) -> None:
    header = {"covey": FORMAT, "run": events[0].run, "events": len(events)}
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("wb") as file:
            file.write(encode(header) + b"\n")
            for event in events:
                entry = {"type": type(event).__name__, "step": event.step, "at": event.at}
                file.write(encode(entry | decode(body(event))) + b"\n")
    except OSError as error:
        raise ConfigError(f"{path}: cannot write the export: {error.strerror}") from None


def read_run(path: str | os.PathLike[str]) -> list[ev.Event]:
    try:
        text = decode_text(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"{path}: cannot read the exported run: {cause}") from None
    # Not `splitlines`: JSON leaves other line separators, such as U+2028, as they are.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    number, events = 1, []
    try:
        header = decode(lines[0][1])
        if header["covey"] > FORMAT:
            raise ConfigError(f"{path} was exported by a newer covey. Upgrade covey to read it.")
        for seq, (number, line) in enumerate(lines[1:], 1):  # noqa: B007 (the error names it)
            entry = decode(line)
            events.append(event_from(entry.pop("type"), entry | {"run": header["run"], "seq": seq}))
        complete = len(events) == header["events"] and isinstance(events[0], ev.RunStarted)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(
            f"{path}:{number}: this is not an exported run, or it is damaged. "
            "Write one with: covey export RUN FILE"
        ) from None
    if not complete:
        raise ConfigError(f"{path}: the export is incomplete. Export the run again.")
    return events
