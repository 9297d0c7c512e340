import asyncio
import json
import os
import subprocess
import sys

import pytest

import covey
from tests.server.support import serve_command
from tests.support import covey_command, covey_json
from tests.support.order import (
    LAMP,
    PAID,
    PIANO,
    SECRET,
    SIGNATURE,
    UNDONE,
    ThreeDaysAgo,
    ledger,
    until_run,
)


@pytest.fixture
def project(example, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.delenv("COOLING_OFF", raising=False)
    monkeypatch.chdir(folder := example("order"))
    return folder


async def send(served, name, body, secret=SECRET):
    """The HTTP status that the example's script prints."""
    command = [sys.executable, "send.py", name, json.dumps(body), served.url]
    env = os.environ | {"HOOK_SECRET": secret, "no_proxy": "*"}
    done = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return (done.stdout + done.stderr).split()[0]


async def test_a_lamp_ships_once_the_cooling_off_period_is_over(project, clock):
    async with covey.Runtime.load(project, clock=clock) as runtime:
        run = (await runtime.run("order", input=LAMP)).run
        assert await clock.advance(runtime, "13d") == []
        await runtime.signal(run, "signed", SIGNATURE)
        assert await clock.advance(runtime, "47h") == []
        (outcome,) = await clock.advance(runtime, "2h")

    assert outcome.result == "Shipped the lamp, signed for by u7."
    assert ledger() == ["booked payment-7", "reserved lamp", "mailed contract-7", "shipped lamp"]


@pytest.mark.parametrize(("signs", "why"), [(True, "no pianos"), (False, "did not come in time")])
async def test_an_order_that_fails_is_undone(project, clock, signs, why):
    async with covey.Runtime.load(project, clock=clock) as runtime:
        run = (await runtime.run("order", input=PIANO)).run
        if signs:
            await runtime.signal(run, "signed", SIGNATURE)
        assert ledger() == PAID
        (outcome,) = await clock.advance(runtime, "30d")

    assert (outcome.status, outcome.undo, ledger()) == ("failed", f"{run}:undo", UNDONE)
    assert why in outcome.error.message


@pytest.mark.slow
def test_the_commands_alone_take_an_order_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.setenv("COOLING_OFF", "0.01s")
    assert "send.py" in covey_json(tmp_path, "init", "order")
    assert "no errors, no warnings" in covey_command(tmp_path, "check").stderr

    start = ("run", "order", "--id", "order-7", "--input", "-")
    covey_json(tmp_path, *start, stdin=json.dumps(PIANO), code=3)
    assert ledger() == PAID
    failed = covey_json(tmp_path, "signal", "order-7", "signed", "--data", '{"by": "u7"}', code=1)

    assert (failed["undo"], ledger()) == ("order-7:undo", UNDONE)
    assert "completed" in covey_command(tmp_path, "show", "order-7:undo").stdout


@pytest.mark.slow
async def test_webhooks_take_an_order_through_two_servers(project, monkeypatch):
    monkeypatch.setenv("COOLING_OFF", "0.01s")
    async with covey.Runtime.load(project) as runtime:
        async with serve_command(project) as served:
            assert await send(served, "paid", PIANO, secret="b3RoZXI=") == "401"
            assert await send(served, "signed", SIGNATURE) == "404"
            assert await send(served, "paid", PIANO) == "202"
            await until_run(runtime, "order-7", "waiting", "signal")

        async with serve_command(project) as served:
            assert (await send(served, "paid", PIANO), ledger()) == ("200", PAID)
            assert await send(served, "signed", {"order": 7}) == "400"
            assert await send(served, "signed", SIGNATURE) == "202"
            await until_run(runtime, "order-7:undo", "completed")
            assert await send(served, "signed", SIGNATURE) == "200"
            assert (await served.get("/runs/order-7"))["status"] == "failed"

    assert ledger() == UNDONE


@pytest.mark.slow
async def test_a_server_wakes_an_order_that_another_process_put_to_sleep(project):
    async with covey.Runtime.load(project, clock=ThreeDaysAgo()) as runtime:
        await runtime.run("order", input=PIANO, id="order-7")
        await runtime.signal("order-7", "signed", SIGNATURE)
        assert ledger() == PAID

        async with serve_command(project):
            await until_run(runtime, "order-7:undo", "completed")

    assert ledger() == UNDONE
