import asyncio

import pytest

import covey
from tests.emulator import Say
from tests.teams.support import FORMATS, agent, completed, results

CLERK = agent("clerk", tools=["read", "write", "dial"], thinking="low") | {"a.txt": "hello"}
ORDERS = ["anthropic-responses-chat", "responses-chat-anthropic", "chat-anthropic-responses"]


@pytest.mark.parametrize("order", ORDERS)
async def test_a_conversation_survives_changes_of_provider_an_interruption_and_a_wait(
    load, emulator, tmp_path, order
):
    first, second, third = (FORMATS[name] for name in order.split("-"))
    ringing = asyncio.Event()

    @covey.tool(read_only=True)
    async def dial() -> str:
        ringing.set()
        return await asyncio.Future()

    def calling(tool, **arguments):
        # Every provider numbers its calls alike, and not in a way that all the others accept.
        return Say(thinking=f"Time to {tool}.", calls=[(tool, arguments, "functions.call:0")])

    def say(model, prompt):
        return load(model, CLERK, tools=[dial]).run("clerk", prompt, session="c1", user="u1")

    emulator.script(calling("read", path="a.txt"), "It says hello.")
    completed(await say(first, "Read it."))

    emulator.script(calling("dial"))
    turn = asyncio.create_task(say(second, "Call them."))
    await ringing.wait()
    turn.cancel()
    await asyncio.wait([turn])

    emulator.script(calling("write", path="b.txt", content="bye"))
    waiting = await say(third, "Write it down.")

    emulator.script("One call is pending.")
    completed(await say(first, "Where are we?"))
    seen = emulator.requests[-1]
    prompts = [said.text for said in seen.messages if said.role == "user"]
    assert prompts == ["Read it.", "Call them.", "Write it down.", "Where are we?"]
    read, dialled, written = (result.text for result in results(seen))
    assert "hello" in read
    assert "not finished" in dialled
    assert "Pending" in written

    emulator.script("Written.", "All is done.")
    runtime = load(third, tools=[dial])
    completed(await runtime.approve(waiting.approvals[0].id))
    completed(await say(second, "And now?"))
    assert (tmp_path / "b.txt").read_text() == "bye"
    assert "Pending" not in results(emulator.requests[-1])[-1].text
    statuses = [turn.status for turn in await runtime.history("c1", user="u1")]
    assert statuses == ["completed", "interrupted", "completed", "completed", "completed"]
