"""What every adapter that drives a program must also do."""

import asyncio
import threading

from covey.types.messages import File
from tests.adapters.support import Emulated

PIXEL = File(
    "dot.png",
    bytes.fromhex(
        "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
        "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
    ),
)
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "scores": {"type": "array", "items": {"type": "number"}},
    },
    "required": ["city", "scores"],
}


def told(emulator):
    """The results of the tools that were called, as the model last saw them."""
    return [said.text for said in emulator.requests[-1].messages if said.role == "tool"]


class Program(Emulated):
    async def test_it_is_given_the_conversation_and_images(self, runtime):
        self.emulator.script("Noted: juniper.", "A red dot.")
        runs = runtime()
        runs.add("it", self.make(None))

        await runs.run("it", "Remember aspen.", session="s")
        outcome = await runs.run("it", "What is this?", session="s", files=[PIXEL])

        messages = self.emulator.requests[-1].messages
        heard = " ".join(said.text for said in messages)
        assert outcome.result == "A red dot."
        assert "Remember aspen." in heard
        assert "Noted: juniper." in heard
        assert [kind for said in messages for kind in said.files] == ["image/png"]

    async def test_cancelling_soon_ends_its_program(self, runtime, programs):
        asked, over = threading.Event(), threading.Event()
        self.emulator.respond = lambda seen: (asked.set(), over.wait(60), "Late.")[-1]
        runs = runtime()
        runs.add("it", self.make(None))
        running = await runs.start("it", "Go.")
        assert await asyncio.to_thread(asked.wait, 60)
        assert programs()

        await runs.cancel(running.id)

        assert (await running).status == "cancelled"
        async with asyncio.timeout(4):
            while programs():
                await asyncio.sleep(0.05)
        over.set()
