"""Jobs whose steps share a value that grows with the job."""

import random
from pathlib import Path

import covey
from benchmarks.growth.measuring import Figures, expect, job

# With a secret to look for, as any runtime has that calls a provider.
SECRETS = ["a-key-for-the-benchmark"]


def words(seed: object, size: int) -> str:
    """Text that does not repeat, and that compression only halves."""
    return random.Random(str(seed)).randbytes(size // 2).hex()


class Talker:
    """Answers every message with 300 bytes. It has no window, so nothing is compacted."""

    name, context, max_output, price, cache_minimum = "bench/talker", None, None, None, None

    def __init__(self) -> None:
        self.most_messages = self.most_characters = 0

    async def reply(self, request: covey.Request, _listener: object) -> covey.Reply:
        count, last = len(request.messages), request.messages[-1].text
        self.most_messages = max(self.most_messages, count)
        self.most_characters = max(self.most_characters, len(last))
        message = covey.Message("assistant", words((count, last[:60]), 300))
        return covey.Reply(message, usage=covey.Usage(request.tokens, 100))


@covey.agent
async def describe(task: covey.Task) -> dict[str, object]:
    return {"item": task.input, "text": words(task.input, 100)}


@job(100, "turns of 600 bytes with a model agent")
async def long_conversation(folder: Path, count: int) -> Figures:
    figures, agent = Figures(), covey.ModelAgent("chat", model=(model := Talker()))
    async with covey.Runtime([agent], folder=folder, secrets=SECRETS) as runtime:
        with figures.cpu("the conversation"):
            for turn in range(count):
                expect("completed", await runtime.run("chat", words(turn, 300), session="long"))
    assert model.most_messages == 2 * count - 1
    figures.journal(folder)
    return figures


async def two_fan_outs(folder: Path, count: int, second: object) -> Figures:
    figures, parts = Figures(), {"first": describe, "second": second}
    steps = [covey.FanOut(name, items="input.items", agent=each) for name, each in parts.items()]
    both = covey.Sequential("both", agents=steps)
    async with covey.Runtime([both], folder=folder, secrets=SECRETS) as runtime:
        with figures.cpu("the run"):
            outcome = await runtime.run("both", input={"items": [*range(count)]})
        with figures.cpu("reading its events"):
            await runtime.events(outcome.run)
    assert len(expect("completed", outcome).result) == count
    figures.journal(folder)
    return figures


@job(100, "items in each of two fan-outs of functions")
async def fan_outs(folder: Path, count: int) -> Figures:
    @covey.agent
    async def count_results(task: covey.Task) -> None:
        assert "first" in task.context

    return await two_fan_outs(folder, count, count_results)


@job(100, "items, where the second fan-out's models read all results of the first")
async def model_fan_outs(folder: Path, count: int) -> Figures:
    figures = await two_fan_outs(folder, count, covey.ModelAgent("a", model=(model := Talker())))
    assert model.most_characters > 100 * count
    return figures
