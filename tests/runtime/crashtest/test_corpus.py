"""The crash test finds the corpus's mistakes, passes their twins, and changes nothing."""

import inspect
import re

import pytest

import covey
from covey.testing import ScriptedModel
from tests.runtime.crashtest.corpus import CORPUS
from tests.runtime.crashtest.support import findings_in

pytestmark = pytest.mark.slow

# The order of a set is fixed within a process. test_command.py finds this mistake from another.
MISSED = {"loops_over_a_set"}


def marked(function):
    lines, first = inspect.getsourcelines(function)
    ((kind, line),) = [
        (found[1], number)
        for number, text in enumerate(lines, first)
        if (found := re.search(r"# finding: (\w+)", text))
    ]
    return kind, f"{inspect.getfile(function)}:{line}"


@pytest.fixture
def team_of(runtime, clock):
    def team_of(function):
        agents = covey.agent(function, name="subject"), covey.ModelAgent("writer", "Write.")
        return runtime(*agents, model=team_of.model, clock=clock, yes=True)

    team_of.model = ScriptedModel(lambda request: "Some text.")
    return team_of


@pytest.fixture
def findings_of(team_of, world):
    async def findings_of(function, *, recorded_with=None):
        team = team_of(recorded_with or function)
        # The signal comes early, so that the recording does not resume, and meet the mistake.
        handle = await team.start("subject", id="r1", deps=world)
        if "wait_for(" in inspect.getsource(function):
            await team.signal("r1", "delivered", resume=False)
        outcome = await handle
        before, requests = await world.state(), len(team_of.model.requests)
        assert outcome.status in ("completed", "waiting"), outcome.error

        findings = await findings_in(team_of(function), "r1", world)

        assert await world.state() == before
        assert len(team_of.model.requests) == requests
        return findings

    return findings_of


def test_the_corpus_has_twenty_mistakes():
    assert len(CORPUS) == 20


@pytest.mark.parametrize("name", CORPUS)
async def test_the_mistake_is_found_at_its_line(name, findings_of):
    mistake, _ = CORPUS[name]

    findings = await findings_of(mistake)

    is_found = marked(mistake) in [(each.kind, each.where) for each in findings]
    assert is_found == (name not in MISSED), findings


@pytest.mark.parametrize("name", CORPUS)
async def test_the_twin_has_no_finding(name, findings_of):
    _, twin = CORPUS[name]
    assert await findings_of(twin) == []


# These twins do more than add steps: they rename steps, or give recorded steps other input.
NEED_A_NEW_RECORD = {
    "makes_a_uuid",
    "sets_a_closure_in_a_step",
    "lists_what_its_steps_move",
    "numbers_steps_by_timing",
    "loops_over_a_set",
}


@pytest.mark.parametrize("name", [each for each in CORPUS if each not in NEED_A_NEW_RECORD])
async def test_the_twin_passes_on_the_record_of_the_mistake(name, findings_of):
    mistake, twin = CORPUS[name]
    assert await findings_of(twin, recorded_with=mistake) == []
