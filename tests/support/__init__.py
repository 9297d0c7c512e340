"""Helpers that tests of several packages share."""

import asyncio
import json
import os
import struct
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

from tests.support import warm

ROOT = Path(__file__).parents[2]
COVEY = [sys.executable, "-m", "covey"]


def write_files(folder, files):
    """Lay out a project from {path: text or bytes}. Text is dedented."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(textwrap.dedent(content).lstrip("\n"), encoding="utf-8")
    return folder


def covey_command(folder, *arguments, stdin="", **options):
    """Run the real command in `folder`."""
    words = ["-C", str(folder), *map(str, arguments)]
    # Only a new interpreter reads PYTHONPATH.
    if options or "PYTHONPATH" in os.environ or not warm.can_run(stdin):
        command = [*COVEY, *words]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, **options)
    else:
        done = warm.run(words, stdin)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def covey_json(folder, *arguments, code=0, **options):
    done = covey_command(folder, *arguments, "--json", **options)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def collect(runtime, event_type):
    """A list that grows with the runtime's events of this type."""
    events = []
    runtime.subscribe(lambda event: isinstance(event, event_type) and events.append(event))
    return events


async def until(condition):
    """Wait for something that is bound to happen. The suite's timeout catches it if it does not."""
    while not condition():
        await asyncio.sleep(0.005)


def png(width, height):
    """A black image."""

    def chunk(kind, data):
        return (
            struct.pack("!I", len(data)) + kind + data + struct.pack("!I", zlib.crc32(kind + data))
        )

    head = struct.pack("!IIBBBBB", width, height, 8, 0, 0, 0, 0)
    pixels = zlib.compress(bytes((1 + width) * height))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )
