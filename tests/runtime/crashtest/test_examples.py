"""No example raises an alarm. `mixed-team` needs its frameworks: see its test in tests/adapters."""

import json
import runpy

import pytest

import covey
from covey.testing import ScriptedModel, assert_durable, call
from tests.examples import (
    test_coding_team as coding,
    test_quickstart as quickstart,
    test_research as research,
    test_werewolf as werewolf,
)
from tests.examples.conftest import emulator, example
from tests.examples.support import policy_with
from tests.examples.test_loan import VARIANTS
from tests.examples.test_research import site
from tests.guard.sandbox.conftest import UNCONFINED
from tests.runtime.crashtest.support import assert_passes
from tests.support import ROOT
from tests.support.order import LAMP, PIANO, SECRET, SIGNATURE, ledger

__all__ = ["emulator", "example", "site"]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_real_models")]


def test_no_example_is_left_out():
    tested = {name.removeprefix("test_").replace("_", "-") for name in globals()}
    assert {each.name for each in (ROOT / "examples").iterdir()} - tested == {"mixed-team"}


async def test_quickstart(example):
    model = quickstart.team("report.md")
    async with covey.Runtime.load(example("quickstart"), model=model) as runtime:
        waiting = await runtime.run("lead", "Report.")
        await assert_passes(runtime, waiting, "waiting")
        await assert_passes(runtime, await runtime.approve(waiting.approvals[0].id))


async def test_loan(example):
    project = example("loan")
    application = json.loads((project / "applications/fair.json").read_text())
    async with covey.Runtime.load(project) as runtime:
        for name in VARIANTS:
            await assert_passes(runtime, await runtime.run(name, input=application))


@pytest.mark.parametrize(("item", "status"), [(LAMP, "completed"), (PIANO, "failed")])
async def test_order(example, clock, monkeypatch, item, status):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.chdir(project := example("order"))
    async with covey.Runtime.load(project, clock=clock) as runtime:
        waiting = await runtime.run("order", input=item)
        await assert_passes(runtime, waiting, "waiting")
        await runtime.signal(waiting.run, "signed", SIGNATURE)
        (outcome,) = await clock.advance(runtime, "3d")
        before = ledger()
        await assert_passes(runtime, outcome, status)
    assert ledger() == before


async def test_support(example):
    project = example("support")
    async with covey.Runtime.load(project) as runtime:
        tested = await assert_durable(runtime, project / "tests/refund.jsonl", deps=object())
    assert tested.notes == []


async def test_tender(example):
    def respond(request):
        is_first = request.messages[-1].role == "user"
        return call("read", path="documents/contract.md") if is_first else "Bid."

    model = ScriptedModel(respond, output_usd=1)
    async with covey.Runtime.load(example("tender"), model=model) as runtime:
        await assert_passes(runtime, await runtime.run("tender"))


async def test_werewolf(example):
    model = ScriptedModel(werewolf.Game(), output_usd=1)
    async with covey.Runtime.load(example("werewolf"), model=model) as runtime:
        await assert_passes(runtime, await runtime.run("game-master", "Play a game"))


async def test_coding_team(example, emulator, monkeypatch):
    monkeypatch.delenv("COVEY_BLOCK_PROVIDERS")  # The emulator takes the provider's place.
    project = example("coding-team")
    emulator.respond = coding.Team(project).once_both_have_edited(None)
    policy = policy_with(project, UNCONFINED)
    async with covey.Runtime.load(project, policy=policy) as runtime:
        await assert_passes(runtime, await runtime.run("driver", "Change it."))


async def test_research(example, site):
    research.fill_in_contact(project := example("research"))
    model = ScriptedModel(research.team(), output_usd=1)
    policy = policy_with(project, UNCONFINED, site.rule)
    async with covey.Runtime.load(project, model=model, policy=policy) as runtime:
        outcome = await runtime.run("research", (project / "task.md").read_text())
        while outcome.approvals:  # With no sandbox, code that follows a web page needs a yes.
            outcome = await runtime.approve(outcome.approvals[0].id)
        requests = len(site.requests)
        await assert_passes(runtime, outcome)
    assert len(site.requests) == requests


async def test_scripts(example):
    folder = example("scripts")
    configure, logs, client, hooks = (
        runpy.run_path(str(folder / f"{name}.py"))
        for name in ("configure", "logs", "mcp_client", "middleware")
    )
    answer = {"item": "kettle", "in_stock": 3, "enough": False}
    refunds = [call("refund", order=7, dollars=20), call("refund", order=8, dollars=900)]
    server = {"command": "python", "args": [str(client["SERVER"])]}
    scripts = [
        (configure["clerk"], [call("stock", item="kettle"), answer], {}),
        (logs["planner"], [call("days_between", start="2031-02-03", end="2031-03-14"), "39"], {}),
        (
            client["converter"],
            [call("units.convert", length=26.2, unit="mi", to="km"), "42 km"],
            {"mcp_servers": {"units": server}},
        ),
        (
            hooks["clerk"],
            [refunds, "One."],
            {"middleware": [hooks["stopwatch"], hooks["too_much"]]},
        ),
    ]
    for agent, replies, settings in scripts:
        async with covey.Runtime([agent], model=ScriptedModel(replies), **settings) as runtime:
            outcome = await runtime.run(agent.name, "Go.", deps={"kettle": 3})
            await assert_passes(runtime, outcome, deps={"kettle": 3})
