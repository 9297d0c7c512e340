"""Starts the reaper process, and collects what the command prints. All of this blocks."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from covey.guard.sandbox.backends import Backend
from covey.guard.sandbox.layout import Layout
from covey.guard.sandbox.settings import SandboxSettings
from covey.types.errors import ToolError
from covey.types.limits import MB

POLL_SECONDS = 0.05
_EMPTY_PLAN = {"unshare": False, "landlock": False, "mounts": (), "families": None}
# A backend's own processes count among the reaper's descendants.
_OWN_PROCESSES = 2
# The command has run, so its output cannot be refused.
_NOT_UTF8 = (
    "Bytes that are not UTF-8 are shown as \ufffd. Do not write them back. "
    "Convert the output, as with iconv -f cp1252 -t utf-8."
)


@dataclass(frozen=True, slots=True)
class Program:
    words: Sequence[str]
    script: str | None = None
    """Python source. It is saved to a file, whose path is appended to `words`."""


@dataclass(frozen=True, slots=True)
class Result:
    success: bool
    exit_code: int
    timed_out: bool
    duration: float
    """In seconds."""
    notes: tuple[str, ...]
    stdout: str
    stderr: str
    quarantined: tuple[str, ...] = ()
    """The new names of protected files that the command created."""


@dataclass(frozen=True, slots=True)
class Launch:
    words: Sequence[str]
    env: Mapping[str, str]
    seconds: float
    backend: Backend
    layout: Layout
    settings: SandboxSettings
    cleanup: Mapping[str, Any]
    """If covey dies, the reaper runs `command` with `input` and `fds`, then removes `scratch`."""


class _Capture:
    """Keeps the start and the end of a stream, where the first error and the summary tend to be."""

    def __init__(self, max_bytes: int) -> None:
        self._half = max(max_bytes // 2, 1)
        self._head, self._tail, self._cut = bytearray(), bytearray(), 0

    def add(self, data: bytes) -> None:
        bytes_left = self._half - len(self._head)
        self._head += data[:bytes_left]
        self._tail += data[bytes_left:]
        if (over := len(self._tail) - self._half) > 0:
            del self._tail[:over]
            self._cut += over

    def text(self) -> str:
        mark = f"\n[cut: {self._cut:,} bytes (policy.sandbox.output_bytes)]\n" * bool(self._cut)
        return (self._head + mark.encode() + self._tail).decode(errors="replace")


def run(launch: Launch, stop: threading.Event) -> Result:
    """Returns once no process of the command is left. Raises `ToolError` if it never started."""
    settings, began = launch.settings, time.monotonic()
    with contextlib.ExitStack() as stack:
        # Files without names, which the command could neither find nor fill.
        plan, spec, ready, report = (
            stack.enter_context(tempfile.TemporaryFile()) for _ in range(4)
        )
        caps = {"memory": settings.memory_mb * MB, "processes": settings.processes + _OWN_PROCESSES}
        workspace = str(launch.layout.workspace)
        program = {"program": launch.words, "env": launch.env, "workspace": workspace}
        confinement = _EMPTY_PLAN | launch.backend.plan(launch.layout)
        _write_json(plan, confinement | caps | program | {"ready": ready.fileno()})
        command = [*launch.backend.wrapper(launch.layout), *_script("confine.py", plan)]
        inner = [plan.fileno(), ready.fileno()]
        watch = {"seconds": launch.seconds, "report": report.fileno(), "cleanup": launch.cleanup}
        _write_json(spec, caps | watch | {"command": command, "fds": inner})
        reaper = subprocess.Popen(
            _script("reaper.py", spec),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[spec.fileno(), report.fileno(), *inner, *launch.cleanup["fds"]],
            cwd="/",
            env={},
            start_new_session=True,  # With no terminal to read, write to or be signalled by.
        )
        with reaper:
            stdout, stderr = _collect(reaper, settings.output_bytes, stop)
        started = os.pread(ready.fileno(), 2, 0)
        ending = json.loads(os.pread(report.fileno(), 4096, 0) or "{}")
    if not ending or not (started or ending["stopped"]):
        problem = "was killed" if started else "could not start"
        raise ToolError(f"the sandbox ({launch.backend.name}) {problem}: {stderr.strip()[-500:]}")
    reasons = {
        "time": f"Killed after {launch.seconds:g} s.",
        "memory": f"Killed for using over {settings.memory_mb} MB (policy.sandbox.memory_mb).",
        "processes": f"Killed at over {settings.processes} processes (policy.sandbox.processes).",
        "changed": "Killed because a protected file was replaced from outside. Run it again.",
    }
    stopped, code = "changed" if b"x" in started else ending["stopped"], ending["exit_code"]
    notes: tuple[str, ...] = (reasons[stopped],) if stopped in reasons else ()
    if "\ufffd" in stdout + stderr:
        notes += (_NOT_UTF8,)
    duration = round(time.monotonic() - began, 3)
    success = code == 0 and not stopped
    return Result(success, code, stopped == "time", duration, notes, stdout, stderr)


def _script(name: str, spec: IO[bytes]) -> list[str]:
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name(name)), str(spec.fileno())]


def _write_json(file: IO[bytes], value: object) -> None:
    file.write(json.dumps(value).encode())
    file.seek(0)


def _collect(reaper: "subprocess.Popen[bytes]", max_bytes: int, stop: threading.Event) -> list[str]:
    assert reaper.stdin is not None
    pipes = (reaper.stdout, reaper.stderr)
    captures = {pipe.fileno(): _Capture(max_bytes) for pipe in pipes if pipe}
    with selectors.DefaultSelector() as selector:
        for descriptor in captures:
            selector.register(descriptor, selectors.EVENT_READ)
        stop_sent, deadline = False, float("inf")
        while selector.get_map() and time.monotonic() < deadline:
            for key, _ in selector.select(POLL_SECONDS):
                if data := os.read(key.fd, MB):
                    captures[key.fd].add(data)
                else:
                    selector.unregister(key.fd)
            if stop.is_set() and not stop_sent:
                stop_sent = True
                with contextlib.suppress(BrokenPipeError):
                    reaper.stdin.write(b"!")
            if reaper.poll() is not None:  # Without a backend, a survivor may hold the pipes.
                deadline = min(deadline, time.monotonic() + POLL_SECONDS)
    reaper.wait()
    return [capture.text() for capture in captures.values()]
