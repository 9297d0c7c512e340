"""No route shows what a hook refused or masked."""

from dataclasses import replace

import covey
from covey.testing import ScriptedModel

CARD = "4111111111111111"


async def test_a_refused_answer_and_a_masked_message_reach_no_client(serve):
    @covey.before(action="agent")
    def mask(call):
        return call.replace(task=replace(call.task, prompt="My PIN is ****."))

    @covey.after(action="agent")
    def refuse(call, result):
        raise covey.Rejected("a card number")

    teller = covey.ModelAgent("teller", model=ScriptedModel([f"Your card is {CARD}."]))
    served = await serve(teller, middleware=[mask, refuse])

    run = await served.run("teller", "My PIN is 739182.", id="r", session="s")

    events = [event async for event in served.events("r")]
    steps = [await served.get("/runs/r/step", key=key) for key in ("teller", "teller/turn-1")]
    pages = [await served.client.get(path) for path in ("/", "/runs/r", "/runs/r?step=teller")]
    shown = repr([run, steps, await served.get("/runs"), [page.text for page in pages]])
    assert (run["status"], run["prompt"]) == ("rejected", "My PIN is ****.")
    assert all("My PIN is ****." in page.text for page in pages)
    assert CARD not in shown + repr(events)
    assert "739182" not in shown
