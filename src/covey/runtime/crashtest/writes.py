"""Notices and prevents the writes that an agent's own code makes outside its steps.

Python's audit events cover new files, connections and processes. They cannot redirect a write, and
they say nothing about files and connections that are already open. So while a test runs, a few
functions are replaced, and a profile function watches for the methods that are written in C.
"""

import asyncio
import builtins
import contextlib
import io
import os
import sqlite3
import stat
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial
from types import FrameType
from typing import Any, TypeAlias
from unittest import mock

Report: TypeAlias = Callable[[str], None]

BACKGROUND_SECONDS = 0.5
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_FILE_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir"), "deletes"),
    **dict.fromkeys(("os.chmod", "os.truncate"), "changes"),
    **dict.fromkeys(("os.link", "os.symlink"), "links to"),
    "os.rename": "moves",
    "os.mkdir": "creates",
    "open": "writes to",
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
    "covey.run": lambda _: "starts or resumes another run",
}
_SENDERS = (
    *(f"socket.socket.{each}" for each in ("send", "sendall", "sendmsg", "sendfile")),
    *(f"ssl.SSLSocket.{each}" for each in ("send", "sendall", "write")),
    *(f"psycopg.{a}Cursor.execute{b}" for a in ("", "Async") for b in ("", "many")),
    "psycopg2.connect",
)
# Repeating what these do is harmless.
_EXEMPT_MODULES = ("importlib", "_frozen_importlib", "logging", "tempfile", "coverage")
_C_METHODS = {"write", "writelines", "execute", "executemany", "executescript"}
_SQL_ROWS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)

_watched: ContextVar[tuple["WriteWatch", Report] | None] = ContextVar("watched", default=None)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For steps and for covey's own work."""
    token = _watched.set(None)
    try:
        yield
    finally:
        _watched.reset(token)


class WriteWatch(contextlib.ExitStack):
    """Enter this on the event loop. Code is watched within `watching`, and in what that starts."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = False
        self.temporary: list[str] = []
        """The temporary files and folders that the watched code has made, which it may use."""
        self._tasks: list[asyncio.Future[Any]] = []
        self._threads: list[threading.Thread] = []
        self._databases: set[sqlite3.Connection] = set()
        self._local = threading.local()

    def __enter__(self) -> "WriteWatch":
        _add_audit_hook()
        self.is_open = True
        self.callback(self._close)
        replacements: dict[str, Callable[..., Any]] = {
            "builtins.open": _open,
            "io.open": _open,
            "builtins.print": _print,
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

    def _close(self) -> None:
        self.is_open = False
        for each in self._databases:
            with contextlib.suppress(sqlite3.Error):  # It is closed, or another thread's.
                each.set_authorizer(None)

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
        tasks, threads = [e for e in self._tasks if not e.done()], self._threads
        self._tasks, self._threads = [], []
        if tasks:
            with self.watching(lambda _: None):  # For the profile function. Each has its context.
                await asyncio.wait(tasks, timeout=BACKGROUND_SECONDS)
                for each in tasks:
                    each.cancel()
                await asyncio.wait(tasks, timeout=BACKGROUND_SECONDS)
        for thread in filter(threading.Thread.is_alive, threads):
            await asyncio.to_thread(thread.join, BACKGROUND_SECONDS)

    def _create_task(self, factory: Any, loop: Any, coroutine: Any, **keywords: Any) -> Any:
        create = factory or (lambda loop, *given, **more: asyncio.Task(*given, loop=loop, **more))
        task = create(loop, coroutine, **keywords)
        if _watched.get():
            self._tasks.append(task)
        return task

    def _watched_too(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A new thread does not get its starter's context."""
        _, report = _watched.get() or (None, None)
        assert report is not None
        return lambda *given, **more: self.watching(report)(function)(*given, **more)

    def _start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        vars(thread)["run"] = self._watched_too(thread.run)
        self._threads.append(thread)
        start(thread)

    def _submit(
        self, submit: Any, pool: ThreadPoolExecutor, function: Any, /, *given: Any, **more: Any
    ) -> Any:
        watched = self._watched_too(function)
        with unwatched():  # The pool's threads serve other work too.
            future = submit(pool, watched, *given, **more)
        with contextlib.suppress(RuntimeError):  # This thread has no event loop.
            self._tasks.append(asyncio.wrap_future(future, loop=asyncio.get_running_loop()))
        return future

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        """This must not raise, since Python would then remove it."""
        if not event.startswith("c_") or function.__name__ not in _C_METHODS:
            return
        owner = getattr(function, "__self__", None)
        with contextlib.suppress(OSError, ValueError, sqlite3.Error):
            if event != "c_call":
                vars(self._local).pop("redirection", contextlib.ExitStack()).close()
            elif _watched.get() and isinstance(owner, sqlite3.Connection | sqlite3.Cursor):
                self._authorize(owner.connection if isinstance(owner, sqlite3.Cursor) else owner)
            elif isinstance(owner, io.IOBase) and _is_open_file_to_protect(owner):
                self._local.redirection = _redirected(owner)

    def _authorize(self, database: sqlite3.Connection) -> None:
        if database not in self._databases:
            self._databases.add(database)
            _, _, path = database.execute("PRAGMA database_list").fetchone()
            if path:  # Otherwise it is in memory.
                database.set_authorizer(partial(_authorizer, path))


def _is_noticed(what: str, path: object = None) -> bool:
    """Report a write, unless it is harmless or is not the watched code's."""
    if not (watched := _watched.get()) or not watched[0].is_open:
        return False
    watch, report = watched
    if isinstance(path, str | bytes | os.PathLike):
        real = os.path.realpath(os.fsdecode(path))
        if real.startswith(("/dev/", "/proc/", *watch.temporary)):
            return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_EXEMPT_MODULES) or frame.f_code.co_name == "_write_to_self":
            return False
    with unwatched():
        report(what)
    return True


def _refuse(what: str, path: object = None) -> None:
    if _is_noticed(what, path):
        raise PermissionError(f"a crash test stopped the code that {what} outside a step")


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)  # It cannot be removed, and does nothing outside a test.


def _audit(event: str, details: tuple[Any, ...]) -> None:
    if not (watched := _watched.get()):
        return
    if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        watched[0].temporary.append(os.path.realpath(details[0]))
    elif verb := _FILE_EVENTS.get(event):
        path = details[0]
        is_read = event == "open" and not details[2] & _WRITING
        if not (is_read or isinstance(path, int) or (event == "os.mkdir" and os.path.isdir(path))):  # noqa: PTH112
            _refuse(f"{verb} {os.fsdecode(path)}", path)
    elif describe := _OTHER_EVENTS.get(event):
        _refuse(describe(*details))


def _open(original: Any, file: Any, mode: str = "r", *given: Any, **more: Any) -> Any:
    """A write goes nowhere, so that the code can go on to its next mistake."""
    is_write = not (isinstance(file, int) or set(mode).isdisjoint("wax+"))
    if is_write and _is_noticed(f"writes to {os.fsdecode(file)}", file):
        file, mode = os.devnull, mode.replace("x", "w")
    return original(file, mode, *given, **more)


def _print(original: Any, *values: object, file: Any = None, **options: Any) -> None:
    """Calls `write` from Python, where the profile function sees it."""
    if isinstance(file, io.IOBase) and file not in (sys.stdout, sys.stderr):
        original(*values, file=(text := io.StringIO()), **options)
        file.write(text.getvalue())
    # Other output is dropped, since it would appear once for each resume.


def _send(original: Any, *given: Any, **more: Any) -> Any:
    _refuse("sends on a connection")
    return original(*given, **more)


def _is_open_file_to_protect(file: Any) -> bool:
    name = getattr(file, "name", None)
    if not isinstance(name, str | os.PathLike) or file in (sys.stdout, sys.stderr):
        return False
    is_regular = file.fileno() > 2 and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return is_regular and _is_noticed(f"writes to {os.fsdecode(name)}", name)


def _redirected(file: Any) -> contextlib.ExitStack:
    """Until the result is closed, what is written to `file` goes nowhere."""
    file.flush()
    undo, number = contextlib.ExitStack(), file.fileno()
    undo.callback(os.close, saved := os.dup(number))
    undo.callback(os.dup2, saved, number)
    undo.callback(file.flush)
    with builtins.open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), number)
    return undo


def _authorizer(path: str, action: int, table: str | None, *_: object) -> int:
    # Even a CREATE TABLE IF NOT EXISTS that finds its table asks to write the schema.
    is_write = action in _SQL_ROWS and not str(table).startswith("sqlite_")
    if not (is_write and _is_noticed(f"writes to the table {table} of {path}", path)):
        return sqlite3.SQLITE_OK
    # Ignoring a DELETE would not prevent it.
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_DELETE else sqlite3.SQLITE_IGNORE
