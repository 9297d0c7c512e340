"""Real PostgreSQL and Temporal servers on this machine, for one test session or benchmark."""

import asyncio
import contextlib
import itertools
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import time
import zlib

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sql(journal, *statements):
    """The rows of the last statement, behind covey's back."""
    url, is_postgres, schema = str(journal).partition("?schema=")
    if is_postgres:
        import psycopg

        db = psycopg.connect(url, options=f"-c search_path={schema}")
    else:
        db = sqlite3.connect(journal)
    with contextlib.closing(db), db:
        cursor = [db.execute(statement) for statement in statements][-1]
        return cursor.fetchall() if cursor.description else []


def stored_in(path):
    """Every byte of a SQLite journal's files, and its compressed texts as they were."""
    files = [file.read_bytes() for file in path.parent.glob(f"{path.name}*") if file.is_file()]
    texts = []
    for (body,) in sql(path, "SELECT body FROM texts WHERE typeof(body) = 'blob'"):
        with contextlib.suppress(zlib.error):
            texts.append(zlib.decompress(body))
    return b"".join(files + texts)


async def until_ownerless(runtime):
    """On PostgreSQL, a process that has died keeps its runs until its lease ends."""
    while await runtime.runs(status="running"):
        await asyncio.sleep(0.05)


def program(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH")
    # PostgreSQL refuses to run as root. In a user namespace it is another user, with root's files.
    return ["unshare", "--map-user=1", "--map-group=1", name] if os.geteuid() == 0 else [name]


class Postgres:
    PASSWORD = "marker-pg/p@ss"

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"postgresql://covey:marker-pg%2Fp%40ss@127.0.0.1:{self.port}/postgres"
        self._numbers = itertools.count(1)

    def new_journal(self):
        return f"{self.url}?schema=journal_{next(self._numbers)}"

    def __enter__(self):
        (password := self.folder / "password").write_text(self.PASSWORD)
        data = ["-D", self.folder / "data", "-E", "UTF8", "--no-sync"]
        login = ["-U", "covey", "-A", "scram-sha-256", f"--pwfile={password}"]
        subprocess.run([*program("initdb"), *data, *login], check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c max_connections=300"
        self._control("start", "-o", options, "-l", self.folder / "log")

    def stop(self, mode="immediate"):
        """`immediate` is a crash, from which the next start recovers."""
        self._control("stop", "-m", mode)

    def _control(self, *words):
        command = [*program("pg_ctl"), "-D", self.folder / "data", "-w", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class Temporal:
    """The development server, which keeps its state in memory."""

    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        # Another connection can take any of the server's ports before the server has bound it.
        assert any(self._start() for _ in range(3)), (self.folder / "log").read_text()
        return self

    def _start(self):
        self.port = free_port()
        self.url = f"temporal://127.0.0.1:{self.port}"
        command = [program("temporal")[-1], "server", "start-dev", "--headless"]
        command += ["--ip", "127.0.0.1", "--port", str(self.port), "--namespace", "other"]
        env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(self.folder)}
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        while self._process.poll() is None:
            if re.search(rf"Server: +\S+:{self.port}\n", (self.folder / "log").read_text()):
                return True
            time.sleep(0.05)
        return False

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
