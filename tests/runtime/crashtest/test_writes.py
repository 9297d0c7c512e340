"""Writes outside a step are reported and do not happen. Harmless ones are left alone."""

import asyncio
import builtins
import csv
import json
import logging
import os
import pickle
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import covey
from tests.runtime.crashtest.support import findings_in


@pytest.fixture
def findings_of(runtime, world):
    """Records a run that does nothing, so that any change of `world` is the crash test's."""

    async def findings_of(work):
        async def idle(task):
            pass

        async def subject(task):
            if asyncio.iscoroutine(result := work(world)):
                await result

        await runtime(covey.agent(idle, name="subject")).run("subject", id="r1")
        before = await world.state()
        findings = await findings_in(runtime(subject), "r1")
        assert await world.state() == before
        return findings

    return findings_of


def replaces_a_file_atomically(world):
    with tempfile.NamedTemporaryFile("w", dir=world.folder.parent, delete=False) as file:
        file.write("new prices")
    Path(file.name).replace(world.folder / "prices.txt")


def links_to_a_temporary_file(world):
    with tempfile.NamedTemporaryFile(dir=world.folder.parent) as file:
        os.link(file.name, world.folder / "link")


def uses_a_database_of_its_own(world):
    with closing(sqlite3.connect(world.folder / "shop.db")) as database, database:
        database.cursor().executemany("insert into orders values (?)", [["mug"]])


def zips(world):
    with zipfile.ZipFile(world.folder / "all.zip", "w") as archive:
        archive.writestr("a", "text")


def in_a_module_named_like_an_exempt_one(world):
    exec("(folder / 'policy').write_text('x')", {"__name__": "coverage_agent", **vars(world)})


def sql(statement):
    return lambda world: world.database.executescript(statement)


WRITES = {
    "write_text": lambda world: (world.folder / "prices.txt").write_text("new"),
    "touch": lambda world: (world.folder / "new").touch(),
    "unlink": lambda world: (world.folder / "prices.txt").unlink(),
    "rmtree": lambda world: shutil.rmtree(world.folder / "inbox", ignore_errors=True),
    "move": lambda world: shutil.move(world.folder / "prices.txt", world.folder / "old"),
    "replace": replaces_a_file_atomically,
    "link": links_to_a_temporary_file,
    "zip": zips,
    "module": in_a_module_named_like_an_exempt_one,
    "json": lambda world: json.dump([1], world.outbox),
    "pickle": lambda world: pickle.dump([1], world.outbox.buffer),
    "csv": lambda world: csv.DictWriter(world.outbox, ["a"]).writerows([{"a": 1}]),
    "truncate": lambda world: world.outbox.truncate(5),
    "os.write": lambda world: os.write(world.outbox.fileno(), b"x"),
    "to_thread": lambda world: asyncio.to_thread(world.outbox.write, "x"),
    "threads": lambda world: asyncio.wait(
        [asyncio.create_task(asyncio.to_thread(world.outbox.write, "x")) for _ in range(8)]
    ),
    "sql in a thread": lambda world: asyncio.to_thread(
        world.database.execute, "insert into orders values (1)"
    ),
    "connect": uses_a_database_of_its_own,
    "update": sql("update orders set item = 'mug'"),
    "delete": sql("delete from orders"),
    "drop": sql("drop table orders"),
    "alter": sql("alter table orders add column price"),
    "system": lambda world: os.system(f"touch {world.folder}/new"),
    "program": lambda world: asyncio.create_subprocess_exec("touch", world.folder / "new"),
    "callback": lambda world: asyncio.get_running_loop().call_soon(world.printer.send, b"x"),
}


@pytest.mark.parametrize("name", WRITES)
async def test_a_write_is_reported_and_prevented(findings_of, world, name):
    world.database.executescript("insert into orders values ('kettle')")

    findings = await findings_of(WRITES[name])

    assert {each.kind for each in findings} == {"write"}


async def test_a_write_to_a_running_program_is_prevented(findings_of):
    with subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        findings = await findings_of(lambda world: program.stdin.write(b"x"))
        assert program.communicate() == (b"", None)
    assert [each.kind for each in findings] == ["write"]


@pytest.mark.slow
async def test_a_thread_that_outlasts_the_test_cannot_write(findings_of, world):
    over, threads = threading.Event(), []

    def late():
        over.wait()
        (world.folder / "late").write_text("x")

    def start(world):
        threads.append(threading.Thread(target=late))
        threads[-1].start()

    try:
        await findings_of(start)
    finally:
        over.set()
    for each in threads:
        each.join()

    assert not (world.folder / "late").exists()


async def test_code_that_is_being_imported_can_run_a_crash_test(runtime, world):
    """As under `coverage run`, an exempt module is then at the bottom of every stack."""

    async def subject(task):
        (world.folder / "new").write_text("x")

    async def test():
        async with covey.Runtime([subject], journal=":memory:") as team:
            await team.run("subject", id="r1")
            (world.folder / "new").unlink()
            return await findings_in(team, "r1")

    outer = {"__name__": "importlib", "run": asyncio.run, "test": test}
    findings = await asyncio.to_thread(eval, "run(test())", outer)

    assert [each.kind for each in findings] == ["write"]
    assert not (world.folder / "new").exists()


def uses_temporary_files(world):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
        (Path(folder) / "a").write_text("x")
        (Path(folder) / "a").rename(Path(folder) / "b")
        file.write((Path(folder) / "b").read_bytes())
        file.seek(0)
        assert file.read() == b"x"
    (Path(folder := tempfile.mkdtemp()) / "a").write_text("x")
    shutil.rmtree(folder)
    number, path = tempfile.mkstemp()
    with os.fdopen(number, "w") as file:
        file.write("x")
    assert Path(path).read_text() == "x"
    Path(path).unlink()


def uses_a_database_in_memory(world):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("create table t (a); insert into t values (1)")
        assert database.execute("select * from t").fetchall() == [(1,)]


def logs(world):
    logger = logging.Logger("shop")
    logger.addHandler(handler := logging.FileHandler(world.folder.parent / "log"))
    logger.warning("A line.")
    handler.close()


HARMLESS = {
    "read": lambda world: (world.folder / "prices.txt").read_text(),
    "select": lambda world: world.database.execute("select * from orders").fetchall(),
    "existing table": sql("create table if not exists orders (item)"),
    "temporary table": sql("create temp table if not exists t (a); insert into t values (1)"),
    "existing folder": lambda world: world.folder.mkdir(parents=True, exist_ok=True),
    "new folder": lambda world: (world.folder / "out/a").mkdir(parents=True, exist_ok=True),
    "print": lambda world: print("A line.") or sys.stderr.write("Another."),
    "devnull": lambda world: Path(os.devnull).write_text("x"),
    "thread": lambda world: asyncio.to_thread(sum, [1, 2]),
    "temporary": uses_temporary_files,
    "memory": uses_a_database_in_memory,
    "logging": logs,
}


@pytest.mark.parametrize("name", HARMLESS)
async def test_what_is_harmless_to_repeat_is_no_finding(findings_of, name):
    assert await findings_of(HARMLESS[name]) == []


async def test_the_process_is_as_it_was_afterwards(findings_of, world):
    def hooks():
        loop = asyncio.get_running_loop()
        replaced = builtins.open, print, socket.socket.send, threading.Thread.start, os.write
        return (*replaced, sys.getprofile(), loop.get_task_factory())

    def work(world):
        world.database.execute("insert into orders values (1)")
        world.outbox.write("x")

    before, now = hooks(), time.time()
    assert len(await findings_of(work)) == 2
    work(world)

    *_, files, rows = await world.state()
    assert (files[world.folder / "outbox.txt"], rows) == (b"x", [(1,)])
    assert hooks() == before
    assert time.time() == pytest.approx(now, abs=3600)
