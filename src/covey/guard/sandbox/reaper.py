"""Runs one command, enforces its limits, and leaves none of its processes behind.

This is a script, and imports nothing of covey's. covey holds the other end of its standard input,
and writes to it to stop the command. If that pipe closes instead, covey has died, and the reaper
does the cleanup as well.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.1
PR_SET_CHILD_SUBREAPER = 36


def supervise(spec: dict[str, Any]) -> None:
    if sys.platform == "linux":
        # Orphans become this process's children, so none can hide by leaving its parent.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for each in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(each, lambda *_: None)

    child = subprocess.Popen(
        spec["command"], stdin=subprocess.DEVNULL, pass_fds=spec["fds"], start_new_session=True
    )
    try:
        stopped = _watch(child, woken, spec)
    finally:
        _kill_all(child)
    code = child.returncode
    report = {"exit_code": code if code >= 0 else 128 - code, "stopped": stopped}
    if stopped == "orphaned":
        cleanup = spec["cleanup"]
        subprocess.run(
            cleanup["command"], input=cleanup["input"], pass_fds=cleanup["fds"], text=True
        )
        shutil.rmtree(cleanup["scratch"], ignore_errors=True)
    else:
        os.write(spec["report"], json.dumps(report).encode())


def _watch(child: "subprocess.Popen[bytes]", woken: int, spec: dict[str, Any]) -> str | None:
    """Why the command has to be stopped, or None once it has ended."""
    deadline = time.monotonic() + spec["seconds"]
    counted = time.monotonic()
    while child.poll() is None:
        if (left := deadline - time.monotonic()) <= 0:
            return "time"
        ready, _, _ = select.select([0, woken], [], [], min(left, POLL_SECONDS))
        if 0 in ready:
            return "cancelled" if os.read(0, 1) else "orphaned"
        if woken in ready and signal.SIGTERM in os.read(woken, 4096):
            return "cancelled"
        if time.monotonic() - counted >= POLL_SECONDS:
            counted, descendants = time.monotonic(), _descendants()
            if len(descendants) > spec["processes"]:
                return "processes"
            if sum(map(_memory, descendants)) > spec["memory"]:
                return "memory"
    return None


def _kill_all(child: "subprocess.Popen[bytes]") -> None:
    descendants = _descendants()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    while descendants:  # Repeat, since a process may have forked in the meantime.
        for pid in descendants:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.001)
        descendants = _descendants()


def _descendants() -> list[int]:
    children = defaultdict(list)
    for pid, parent in _parents():
        children[parent].append(pid)
    descendants = children[os.getpid()]
    for pid in descendants:
        descendants += children[pid]
    return descendants


def _parents() -> Iterator[tuple[int, int]]:
    if sys.platform != "linux":
        with subprocess.Popen(["/bin/ps", "-axo", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            pairs = (map(int, line.split()) for line in ps.stdout or ())
            yield from ((pid, parent) for pid, parent in pairs if pid != ps.pid)
        return
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            # The name comes first, in parentheses, and may hold anything.
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield int(folder.name), int(fields[1])


def _memory(pid: int) -> int:
    """Bytes that the process holds, without the files that it has mapped."""
    if sys.platform != "linux":
        listed = subprocess.run(["/bin/ps", "-o", "rss=", "-p", str(pid)], capture_output=True)
        return 1024 * int(listed.stdout.strip() or 0)
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    except OSError:
        return 0
    return 1024 * sum(int(e.split()[1]) for e in lines if e.startswith((b"RssAnon", b"RssShmem")))


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[1])) as file:
        given = json.load(file)
    supervise(given)
