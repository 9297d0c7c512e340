"""The crash test finds the corpus's mistakes, passes their twins, and changes nothing."""

import inspect
import re

import pytest

import covey
from covey.runtime.crashtest.resumes import crashtest
from covey.runtime.runtime import manager_of
from covey.testing import ScriptedModel
from tests.runtime.crashtest.corpus import CORPUS


def marked(function):
    lines, first = inspect.getsourcelines(function)
    ((kind, line),) = [
        (found[1], number)
        for number, text in enumerate(lines, first)
        if (found := re.search(r"# finding: (\w+)", text))
    ]
    return kind, f"corpus.py:{line}"


@pytest.fixture
def findings_of(runtime, world, clock):
    async def findings_of(function):
        model = ScriptedModel(lambda request: "Some text.")
        agents = covey.agent(function, name="subject"), covey.ModelAgent("writer", "Write.")
        team = runtime(*agents, model=model, clock=clock, yes=True)
        # The signal comes early, so that the recording does not resume, and meet the mistake.
        handle = await team.start("subject", id="r1", deps=world)
        if "wait_for(" in inspect.getsource(function):
            await team.signal("r1", "delivered", resume=False)
        outcome = await handle
        before, requests = await world.state(), len(model.requests)
        assert outcome.status in ("completed", "waiting"), outcome.error

        tested = await crashtest(await manager_of(team), await team.events("r1"), world)

        assert await world.state() == before
        assert len(model.requests) == requests
        return tested.findings

    return findings_of


def test_the_corpus_has_twenty_mistakes():
    assert len(CORPUS) == 20


@pytest.mark.parametrize("name", CORPUS)
async def test_the_mistake_is_found_at_its_line(name, findings_of):
    mistake, _ = CORPUS[name]
    kind, line = marked(mistake)

    findings = await findings_of(mistake)

    assert any(each.kind == kind and line in str(each) for each in findings), findings


@pytest.mark.parametrize("name", CORPUS)
async def test_the_twin_has_no_finding(name, findings_of):
    _, twin = CORPUS[name]
    assert not await findings_of(twin)
