"""Notices and prevents the writes that an agent's own code makes outside its steps.

Python's audit events cover new files, connections and processes. They cannot redirect a write, and
they say nothing about files and connections that are already open. So while a test runs, a few
functions are replaced, and a profile function watches for the methods that are written in C.
"""

import asyncio
import contextlib
import io
import os
import pickle
import sqlite3
import stat
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial
from types import BuiltinMethodType, FrameType
from typing import Any, TypeAlias
from unittest import mock

from covey.runtime.crashtest.open_files import C_METHODS, protect

Report: TypeAlias = Callable[[str], None]

BACKGROUND_SECONDS = 0.5
POLL_SECONDS = 0.005
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# Each with the positions of the paths that it changes.
_FILE_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), ("deletes", [0])),
    **dict.fromkeys(("os.chmod", "os.chown", "os.truncate", "os.utime"), ("changes", [0])),
    **dict.fromkeys(("os.link", "os.symlink"), ("creates", [1])),
    "os.rename": ("moves a file to or from", [1, 0]),
    "os.mkdir": ("creates", [0]),
    "open": ("writes to", [0]),
}
_OTHER_EVENTS: dict[str, Callable[..., str]] = {
    "socket.connect": lambda _, address: f"connects to {address}",
    "socket.getaddrinfo": lambda host, port, *_: f"connects to {host}:{port}",
    "socket.gethostbyname": lambda host: f"connects to {host}",
    "socket.sendto": lambda _, address: f"sends to {address}",
    "subprocess.Popen": lambda program, *_: f"starts the program {program}",
    "os.posix_spawn": lambda program, *_: f"starts the program {program}",
    "os.exec": lambda program, *_: f"starts the program {program}",
    "os.system": lambda _: "starts a shell",
    "os.fork": lambda: "starts a process",
    **dict.fromkeys(("os.kill", "os.killpg"), lambda *_: "signals a process"),
    "covey.run": lambda _: "starts or resumes another run",
}
_SENDERS = (
    *(f"socket.socket.{each}" for each in ("send", "sendall", "sendmsg", "sendfile")),
    *(f"ssl.SSLSocket.{each}" for each in ("send", "sendall", "write")),
    *(f"psycopg.{a}Cursor.execute{b}" for a in ("", "Async") for b in ("", "many")),
    "psycopg2.connect",
)
# Repeating what these do is harmless.
_EXEMPT_PACKAGES = {"importlib", "_frozen_importlib", "logging", "tempfile", "coverage"}
# The event loop's wake-up, and what `rmtree` does within a folder that has been judged as a whole.
_EXEMPT_FUNCTIONS = ("_write_to_self", "_rmtree_safe_fd")
_CONSOLE = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty")

_watched: ContextVar[tuple["WriteWatch", Report] | None] = ContextVar("watched", default=None)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For steps and for covey's own work."""
    token = _watched.set(None)
    try:
        yield
    finally:
        _watched.reset(token)


class WriteStopped(PermissionError):
    pass


class WriteWatch(contextlib.ExitStack):
    """Enter this on the event loop. Code is watched within `watching`, and in what that starts.

    A thread or a callback that outlasts the test stays watched, or its write would happen then.
    """

    def __init__(self) -> None:
        super().__init__()
        self.callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        """The frames that run the test, which are on the stack of the watched code too."""
        self.temporary: list[str] = []
        """The temporary files and folders that the watched code has made, which it may use."""
        self._tasks: list[asyncio.Future[Any]] = []
        self._threads: list[threading.Thread] = []
        self._background_timeout = BACKGROUND_SECONDS
        self._protections: dict[FrameType, contextlib.ExitStack] = {}
        self._local = threading.local()

    def __enter__(self) -> "WriteWatch":
        _add_audit_hook()
        replacements: dict[str, Callable[..., Any]] = {
            "builtins.open": _open,
            "io.open": _open,
            "builtins.print": _print,
            "pickle.dump": _dump,
            "os.write": _write,
            "threading.Thread.start": self._start_thread,
            "concurrent.futures.ThreadPoolExecutor.submit": self._submit,
        }
        for name, replacement in (dict.fromkeys(_SENDERS, _send) | replacements).items():
            with contextlib.suppress(ImportError):
                self._replace(name, replacement)
        loop = asyncio.get_running_loop()
        self.callback(loop.set_task_factory, factory := loop.get_task_factory())
        loop.set_task_factory(partial(self._create_task, factory))
        return self

    def _replace(self, name: str, replacement: Callable[..., Any]) -> None:
        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            function = partial(replacement, original) if _watched.get() else original
            return function(*arguments, **keywords)

        patch = mock.patch(name, dispatch)
        original, _ = patch.get_original()
        self.enter_context(patch)

    @contextlib.contextmanager
    def watching(self, report: Report) -> Iterator[None]:
        state, token = vars(self._local), _watched.set((self, report))
        state["depth"] = state.get("depth", 0) + 1
        if state["depth"] == 1:
            state["profile"] = sys.getprofile()
            sys.setprofile(self._profile)
        try:
            yield
        finally:
            _watched.reset(token)
            state["depth"] -= 1
            if not state["depth"]:
                sys.setprofile(state["profile"] if callable(state["profile"]) else None)

    async def end_background_work(self) -> None:
        """Tasks and threads that the code did not wait for must not write after the test."""
        await asyncio.sleep(0)  # For the callbacks that the code scheduled last.
        tasks, threads = [e for e in self._tasks if not e.done()], self._threads
        self._tasks, self._threads = [], []
        tasks += [asyncio.ensure_future(_join(each)) for each in threads if each.is_alive()]
        if not tasks:
            return
        with self.watching(lambda _: None):  # Installs the profile function for the tasks.
            _, pending = await asyncio.wait(tasks, timeout=self._background_timeout)
            if pending:  # Such as a heartbeat, which every resume would wait for in vain.
                self._background_timeout = POLL_SECONDS
            for each in pending:
                each.cancel()
            await asyncio.wait(tasks, timeout=BACKGROUND_SECONDS)

    def _create_task(self, factory: Any, loop: Any, coroutine: Any, **keywords: Any) -> Any:
        create = factory or (lambda loop, *given, **more: asyncio.Task(*given, loop=loop, **more))
        task = create(loop, coroutine, **keywords)
        if _watched.get():
            self._tasks.append(task)
            task.add_done_callback(_retrieve_error)
        return task

    def _with_current_watch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A new thread does not get its starter's context."""
        _, report = _watched.get() or (None, None)
        assert report is not None
        return lambda *given, **more: self.watching(report)(function)(*given, **more)

    def _start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        run = self._with_current_watch(thread.run)

        def run_quietly() -> None:
            with contextlib.suppress(WriteStopped):
                run()

        vars(thread)["run"] = run_quietly
        self._threads.append(thread)
        start(thread)

    def _submit(
        self, submit: Any, pool: ThreadPoolExecutor, function: Any, /, *given: Any, **more: Any
    ) -> Any:
        watched = self._with_current_watch(_called_from_python(function))
        with unwatched():  # The pool's threads serve other work too.
            future = submit(pool, watched, *given, **more)
        with contextlib.suppress(RuntimeError):  # This thread has no event loop.
            self._tasks.append(asyncio.wrap_future(future, loop=asyncio.get_running_loop()))
            self._tasks[-1].add_done_callback(_retrieve_error)
        return future

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        """This must not raise, since Python would then remove it."""
        if not event.startswith("c_") or function.__name__ not in C_METHODS:
            return
        with contextlib.suppress(OSError, ValueError, sqlite3.Error):
            if event != "c_call":
                self._protections.pop(frame, contextlib.ExitStack()).close()
            elif _watched.get():
                self._protections[frame] = protect(function.__self__, _report_if_watched)


async def _join(thread: threading.Thread) -> None:
    while thread.is_alive():  # noqa: ASYNC110 (a thread that joined it could not be cancelled)
        await asyncio.sleep(POLL_SECONDS)


def _retrieve_error(task: "asyncio.Future[Any]") -> None:
    """Otherwise asyncio logs the error of a stopped write, once for each resume."""
    if not task.cancelled():
        task.exception()


def _called_from_python(function: Any) -> Any:
    """The profile function does not see a call from C, as in `to_thread(file.write, text)`."""
    if isinstance(function, partial):
        arguments = map(_called_from_python, function.args)
        return partial(_called_from_python(function.func), *arguments, **function.keywords)
    if isinstance(function, BuiltinMethodType) and function.__name__ in C_METHODS:
        return lambda *given, **more: function(*given, **more)
    return function


def _report_if_watched(what: str, *names: Any) -> bool:
    """Report a write by the watched code, unless it is harmless. Returns whether it was reported.

    `names` are the path or the descriptor of the file.
    """
    if not (watched := _watched.get()):
        return False
    watch, report = watched
    if any(_is_scratch(each, watch.temporary) for each in names):
        return False
    if any(
        _is_exempt(e) for e, _ in traceback.walk_stack(sys._getframe()) if e not in watch.callers
    ):
        return False
    with unwatched():
        report(what)
    return True


def _is_scratch(target: Any, temporary: list[str]) -> bool:
    """Whether a path or a descriptor is the console, or the watched code's own temporary file."""
    if not isinstance(target, int):
        path = os.fsdecode(target)
        return path in _CONSOLE or os.path.realpath(path).startswith(tuple(temporary))
    file = os.fstat(target)
    if stat.S_ISSOCK(file.st_mode) or (stat.S_ISREG(file.st_mode) and not file.st_nlink):
        return True  # A socket's own `send` is watched. A `TemporaryFile` has no name.
    harmless: list[int | str] = [1, 2, os.devnull, *temporary]
    for each in harmless:
        with contextlib.suppress(OSError):
            if os.path.samestat(file, os.stat(each)):  # noqa: PTH116
                return True
    return False


def _is_exempt(frame: FrameType) -> bool:
    package, function = str(frame.f_globals.get("__name__")).split(".")[0], frame.f_code.co_name
    if function in ("mkdir", "makedirs") and package in ("os", "pathlib"):
        return bool(frame.f_locals.get("exist_ok"))
    return package in _EXEMPT_PACKAGES or function.startswith(_EXEMPT_FUNCTIONS)


def _refuse(what: str, *names: Any) -> None:
    if _report_if_watched(what, *names):
        raise WriteStopped(f"covey stopped the code that {what} outside a step")


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)  # It cannot be removed, and does nothing outside a test.


def _audit(event: str, details: tuple[Any, ...]) -> None:
    if not (watched := _watched.get()):
        return
    if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        watched[0].temporary.append(os.path.realpath(details[0]))
    elif event in _FILE_EVENTS:
        verb, positions = _FILE_EVENTS[event]
        if event == "open" and (isinstance(details[0], int) or not details[2] & _WRITING):
            return
        if event == "os.mkdir" and os.path.isdir(details[0]):  # noqa: PTH112
            return
        for path in (details[each] for each in positions):
            shown = "an open file" if isinstance(path, int) else os.fsdecode(path)
            _refuse(f"{verb} {shown}", path)
    elif describe := _OTHER_EVENTS.get(event):
        _refuse(describe(*details))


def _open(original: Any, file: Any, mode: str = "r", *given: Any, **more: Any) -> Any:
    """A write goes nowhere, so that the code can go on to its next mistake."""
    is_write = not (isinstance(file, int) or set(mode).isdisjoint("wax+"))
    if is_write and _report_if_watched(f"writes to {os.fsdecode(file)}", file):
        file, mode = os.devnull, mode.replace("x", "w")
    return original(file, mode, *given, **more)


def _print(original: Any, *values: object, file: Any = None, **options: Any) -> None:
    """Calls `write` from Python, where the profile function sees it."""
    if file not in (None, sys.stdout, sys.stderr):
        original(*values, file=(text := io.StringIO()), **options)
        file.write(text.getvalue())
    # Other output is dropped, since it would appear once for each resume.


def _send(original: Any, *given: Any, **more: Any) -> Any:
    _refuse("sends on a connection")
    return original(*given, **more)


def _dump(original: Any, obj: object, file: Any, *given: Any, **more: Any) -> None:
    """Calls `write` from Python, as `_print` does."""
    file.write(pickle.dumps(obj, *given, **more))


def _write(original: Any, number: int, data: bytes) -> Any:
    is_reported = _report_if_watched("writes to an open file or pipe", number)
    return len(data) if is_reported else original(number, data)
