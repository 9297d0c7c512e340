"""Writes refund.jsonl anew, after a change that was meant: `python -m tests.record`."""

import asyncio
import tempfile
from pathlib import Path

from shop import Shop

import covey
from covey.testing import ScriptedModel, call

TESTS = Path(__file__).parent
REPLIES = {
    "triage": [call("handoff", agent="billing", reason="A refund.")],
    "billing": [call("orders"), call("refund", order=7, cents=4900), "It is on its way."],
}


async def record(shop: Shop) -> None:
    model = ScriptedModel(REPLIES, input_usd=3, output_usd=15)
    async with covey.Runtime.load(TESTS.parent, model=model, journal=":memory:") as runtime:
        waiting = await runtime.run("triage", "Refund my kettle.", id="r", user="u1", deps=shop)
        await runtime.approve(waiting.approvals[0].id, by="staff", deps=shop)
        await runtime.export(waiting.run, TESTS / "refund.jsonl")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(record(Shop(Path(folder) / "shop.db")))
