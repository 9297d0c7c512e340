import pytest

import covey
from covey import events
from covey.testing import ScriptedModel, call
from tests.emulator import Say
from tests.examples.support import results
from tests.teams.support import CLAUDE, GPT, completed

# By the opening of its instructions: what each specialist reads, and a trap that lies there.
SPECIALISTS = {
    "You make sure": ("addendum-1.md", "brought forward by seven days"),
    "You judge whether": ("specification.md", "1,200 lamps"),
    "You judge what": ("contract.md", "do not count toward"),
}
ANSWER = "Bid on conditions. See out/report.md."


def respond(seen):
    """Specialists pass on what they read, and the editor writes down what it was given."""
    file = next((v[0] for k, v in SPECIALISTS.items() if seen.system.startswith(k)), None)
    last = seen.messages[-1]
    if last.role == "tool":
        return Say(last.text if file else ANSWER, thinking="That settles it.")
    if file:
        return Say(thinking="Read first.", calls=[("read", {"path": f"documents/{file}"})])
    report = {"path": "out/report.md", "content": last.text}
    return Say(thinking="Weigh it up.", calls=[("write", report)])


@pytest.mark.parametrize(("model", "key"), [(CLAUDE, "output_config"), (GPT, "reasoning")])
async def test_all_four_think_and_their_findings_make_one_report(example, emulator, model, key):
    project, emulator.respond = example("tender"), respond

    async with covey.Runtime.load(project, model=model) as runtime:
        stream = [event async for event in runtime.stream("tender")]

    assert completed(stream[-1].outcome) == ANSWER
    report = (project / "out/report.md").read_text()
    assert [trap for _, trap in SPECIALISTS.values() if trap not in report] == []
    assert [seen.body[key]["effort"] for seen in emulator.requests] == ["medium"] * 6 + ["high"] * 2
    thoughts = [e for e in stream if isinstance(e, events.TextDelta) and e.thinking]
    assert len({each.step for each in thoughts}) == 8
    assert "That settles it." not in report


async def test_the_readmes_list_of_traps_is_hidden_from_the_agents(example):
    looks = [call("read", path="README.md"), call("grep", pattern="110%|Example Lighting")]
    model = ScriptedModel([[*looks, call("list", path="documents")], "Done."], output_usd=1)

    async with covey.Runtime.load(example("tender"), model=model) as runtime:
        await runtime.run("commercial", "Find the traps.")

    read, found, listed = results(model, "commercial")
    assert read.is_error
    assert found.text.splitlines() == ["bidder.md:1:# Example Lighting Ltd"]
    assert "addendum-1.md" in listed.text
