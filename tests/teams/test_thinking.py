import json

import pytest

from covey import events
from tests.emulator import Say
from tests.teams.support import CLAUDE, FORMATS, THINKS_ON_A_BUDGET, agent, completed, results

THINKERS = [*FORMATS.values(), THINKS_ON_A_BUDGET, "lab/deepseek-v4"]
EDITOR = agent("editor", tools=["read", "write", "publish"], thinking="high") | {"a.txt": "draft"}
READ = Say(thinking="First, read.", calls=[("read", {"path": "a.txt"})])
PUBLISH = Say(thinking="Now publish.", calls=[("publish", {})])


def publish(description):
    source = f"""
        import covey

        @covey.tool(approval=True)
        def publish() -> str:
            '''{description}'''
            return "published"
    """
    return {"tools/publish.py": source}


def thoughts_sent_back(seen):
    text = json.dumps(seen.body)
    return sum(text.count(f'"{key}": "') for key in ("signature", "encrypted_content"))


@pytest.mark.parametrize("model", THINKERS)
async def test_thinking_is_streamed_between_tool_calls_and_kept_out_of_the_answer(
    load, emulator, model
):
    emulator.script(READ, PUBLISH, Say("Out.", thinking="All done."))
    runtime = load(model, EDITOR | publish("Publish."), yes=True)

    stream = [event async for event in runtime.stream("editor", "Publish the draft.")]

    assert completed(stream[-1].outcome) == "Out."
    thought = "".join(e.text for e in stream if isinstance(e, events.TextDelta) and e.thinking)
    assert thought == "First, read.Now publish.All done."


@pytest.mark.parametrize("model", THINKERS)
async def test_thinking_goes_back_unchanged_after_a_wait_and_a_restart(load, emulator, model):
    emulator.script(READ, PUBLISH, "Out.")
    waiting = await load(model, EDITOR | publish("Publish.")).run("editor", "Publish the draft.")

    assert completed(await load(model).approve(waiting.approvals[0].id)) == "Out."

    _, before, after = emulator.requests
    assert after.messages[: len(before.messages)] == before.messages
    assert results(after)[-1].text == "published"
    assert thoughts_sent_back(after) == (0 if after.api == "chat" else 2)


async def test_a_run_goes_on_when_a_tool_is_reworded_under_its_signed_thinking(load, emulator):
    emulator.script(READ, PUBLISH, READ, "Out.")
    waiting = await load(CLAUDE, EDITOR | publish("Publish.")).run("editor", "Publish the draft.")

    runtime = load(CLAUDE, publish("Put the draft on the site."))
    assert completed(await runtime.approve(waiting.approvals[0].id)) == "Out."

    assert "bound to a different conversation" in emulator.refusals.pop()
    assert [thoughts_sent_back(seen) for seen in emulator.requests] == [0, 1, 0, 1]
    assert [result.text for result in results(emulator.requests[-1])].count("published") == 1
