"""Values that many steps share are stored once, and every reader still gets them whole."""

import copy
import dataclasses
import json
import pickle
import random

import pytest

import covey
from covey import events
from covey.journal.codec import pack, unpack
from covey.journal.references import TextWithParts, Unpacker
from covey.journal.shared_cache import SharedValueCache
from covey.runtime.runtime import config_of
from covey.testing import ScriptedModel, call
from covey.types.task import Task
from tests.support.servers import sql, stored_in

pytestmark = pytest.mark.both_stores

SECRET, PASSPHRASE = "sk-marigold-0123456789", "a passphrase of some length"
ENCRYPTION = pytest.mark.parametrize("key", [None, PASSPHRASE], ids=["plain", "encrypted"])


def noise(seed, size=300):
    return random.Random(seed).randbytes(size // 2).hex()


def stored_bytes(journal):
    queries = ("SELECT data FROM events", "SELECT body FROM texts", "SELECT hash FROM text_uses")
    return sum(len(cell) for query in queries for (cell,) in sql(journal, query))


def two_fan_outs(second, text=lambda item: noise(item, 100)):
    async def describe(task):
        return {"item": task.input, "tags": [text(task.input)]}

    parts = {"first": describe, "second": second}
    steps = [covey.FanOut(name, items="input.items", agent=each) for name, each in parts.items()]
    return covey.Sequential("both", agents=steps)


@pytest.mark.parametrize("kind", ["function", "model"])
async def test_the_journal_of_two_fan_outs_grows_with_their_items(runtime, journal, kind):
    async def count(task):
        return len(task.context["first"])

    model = ScriptedModel(lambda request: str(request.messages[-1].text.count('"tags"')))
    made = runtime(
        two_fan_outs(count if kind == "function" else covey.ModelAgent("a", model=model))
    )
    sizes = []
    for items in (20, 60):
        outcome = await made.run("both", input={"items": [*range(items)]})
        assert [*map(int, outcome.result.values())] == [items] * items
        sizes.append(stored_bytes(journal))
        await made.purge(outcome.run)

    assert sizes[1] < 3.3 * sizes[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda context: context["first"],
        lambda context: context.get("first"),
        lambda context: context.pop("first"),
        lambda context: context.setdefault("first"),
        lambda context: context.popitem()[1],
        lambda context: context.copy()["first"],
        lambda context: {**context}["first"],
        lambda context: (context | {})["first"],
        lambda context: next(iter(context.values())),
        lambda context: dict(context.items())["first"],
    ],
)
@pytest.mark.sqlite_only
async def test_an_agent_that_changes_a_shared_result_changes_only_its_own_copy(runtime, read):
    async def spoil(task):
        first = read(task.context)
        assert type(first) is dict
        first["item-1"]["tags"].append("spoilt")
        return len(first["item-1"]["tags"])

    made = runtime(two_fan_outs(spoil, lambda item: noise(item, 1000)))

    outcome = await made.run("both", input={"items": [1, 2, 3]})

    assert [*outcome.result.values()] == [2, 2, 2]
    assert "spoilt" not in repr(await made.events(outcome.run))


@ENCRYPTION
async def test_a_run_with_a_shared_result_resumes_replays_forks_and_is_erased(
    runtime, journal, key
):
    async def check(task, ctx):
        if task.input == 2:
            await ctx.approve("Go on?")
        return json.loads(json.dumps(task.context))["first"]["item-3"]["tags"][0][-30:]

    def make(**settings):
        flow = two_fan_outs(check, lambda item: f"{noise(item, 1000)} {SECRET}")
        return runtime(flow, journal_key=key, **settings)

    waiting = await make(secrets=[SECRET]).run("both", input={"items": [1, 2, 3]})
    other = make()
    done = await other.approve(waiting.approvals[0].id)

    assert [each.endswith(SECRET) for each in done.result.values()] == [True] * 3
    assert SECRET not in repr(await other.events(done.run))
    assert SECRET not in repr(sql(journal, "SELECT body FROM texts"))
    assert (await other.replay(done.run)).differences == []
    fork = await other.fork(done.run, step="both/second/item-3")
    await other.purge(done.run)
    assert (await make().verify(fork.run)).problem is None
    await other.cancel(fork.run)
    await other.purge(fork.run)
    assert sql(journal, "SELECT hash FROM texts UNION ALL SELECT hash FROM text_parts") == []


@ENCRYPTION
@pytest.mark.parametrize("history_length", [0, 2, 10])  # 10 makes a block.
async def test_requests_with_a_shared_result_are_read_replayed_forked_and_erased(
    runtime, journal, key, history_length
):
    sent = []

    def reply(request):
        sent.append([message.to_json() for message in request.messages])
        return "Read."

    def make(prompt="Compare."):
        async def ask(task, ctx):
            history = [
                covey.Message(("user", "assistant")[n % 2], str(n)) for n in range(history_length)
            ]
            await ctx.call("reader", prompt, context=task.context, history=history, name="read")

        flow = two_fan_outs(ask, lambda item: f"{noise(item, 1000)} {SECRET}")
        reader = covey.ModelAgent("reader", model=ScriptedModel(reply))
        return runtime(flow, reader, journal_key=key, secrets=[SECRET])

    made = make()
    first, second = [await made.run("both", input={"items": [1, 2, 3]}) for _ in range(2)]
    await made.purge(first.run)

    events = await make().events(second.run)
    recorded = [e.input["messages"] for e in events if getattr(e, "action", "") == "model"]
    assert recorded == sent[3:]  # The second run's.
    assert [type(each[-1]["text"]) for each in sent] == [str] * 6
    assert noise(3, 1000) in sent[0][-1]["text"]
    assert SECRET not in repr(sent) + repr(sql(journal, "SELECT body FROM texts"))
    assert (await make().replay(second.run)).differences == []
    assert "Contrast." in (await make("Contrast.").replay(second.run)).differences[0]
    fork = await make().fork(second.run, step="both/second/item-3")
    await made.purge(second.run)
    assert (fork.status, (await make().verify(fork.run)).problem) == ("completed", None)
    await made.purge(fork.run)
    assert sql(journal, "SELECT hash FROM texts UNION ALL SELECT hash FROM text_parts") == []


async def test_a_subscriber_can_convert_a_request_with_a_shared_result(runtime):
    model = ScriptedModel(lambda request: "Read.")
    made = runtime(two_fan_outs(covey.ModelAgent("a", model=model), lambda item: noise(item, 3000)))

    events = [dataclasses.asdict(e) async for e in made.stream("both", input={"items": [1]})]

    (request,) = (each["input"] for each in events if each.get("action") == "model")
    assert noise(1, 3000) in request["messages"][0]["text"]


def talker():
    model = ScriptedModel(lambda request: noise(-len(request.messages)))
    return covey.ModelAgent("talker", model=model), model


async def test_each_turn_of_a_conversation_adds_about_as_much_to_the_journal(runtime, journal):
    made, sizes = runtime(talker()[0]), []
    for turn in range(1, 49):
        await made.run("talker", noise(turn), session="s")
        sizes += [stored_bytes(journal)] * (turn % 16 == 0)

    assert sizes[2] - sizes[1] < 1.2 * (sizes[1] - sizes[0])


@ENCRYPTION
async def test_a_turn_stays_whole_when_the_turns_before_it_are_purged(runtime, journal, key):
    agent, model = talker()
    made = runtime(agent, journal_key=key)
    *earlier, last = [(await made.run("talker", noise(n), session="s")).run for n in range(20)]

    for run in earlier:
        await made.purge(run)

    other = runtime(agent, journal_key=key)
    assert (await other.verify(last)).problem is None
    root = next(each for each in await other.events(last) if isinstance(each, events.StepStarted))
    assert Task.from_json(root.input).history == model.requests[-1].messages[:-1]
    await other.purge(last)
    assert sql(journal, "SELECT hash FROM texts UNION ALL SELECT hash FROM text_parts") == []


@pytest.mark.sqlite_only
async def test_a_secret_that_becomes_known_is_kept_out_of_later_requests(runtime, journal):
    agent, model = talker()
    made = runtime(agent, env={})
    for turn in range(10):
        await made.run("talker", f"{turn}: {SECRET}", session="s")

    config_of(made).secrets.add(SECRET)
    await made.run("talker", "And now?", session="s")

    assert SECRET in model.requests[-2].messages[0].text
    assert SECRET not in repr(model.requests[-1].messages)


@pytest.mark.sqlite_only
async def test_an_encrypted_journal_has_no_block_in_the_clear(runtime, journal):
    made = runtime(talker()[0], journal_key=PASSPHRASE)
    for _ in range(10):
        await made.run("talker", "quokka", session="s")

    assert b"quokka" not in stored_in(journal)


def random_value(draw, depth=0):
    texts = ["", "a", "\0", "\0*ab", "\0=", "\0+", "é" * 300, "x\n</input>\n\n" + "y" * 2500]
    if depth > 3 or draw.random() < 0.3:
        return draw.choice([*texts, None, True, 1, 1.5])
    if draw.random() < 0.5:
        size = draw.choice([0, 2, 8, 21]) if depth < 3 else 1
        return [random_value(draw, depth + 1 + size // 8) for _ in range(size)]
    keys = draw.sample([*texts, "history", "messages", "context", "text", "waits"], 4)
    return {key: random_value(draw, depth + 1) for key in keys}


@pytest.mark.sqlite_only
@pytest.mark.parametrize("seed", range(4))
def test_any_value_comes_back_as_it_was(seed):
    draw = random.Random(seed)
    for _ in range(30):
        history = tuple(covey.Message("user", noise(n, 250)) for n in range(draw.randrange(40)))
        context = {name: random_value(draw) for name in ("a", "\0b")}
        task = Task.from_json({"input": random_value(draw), "context": context})
        started = events.StepStarted(
            action="agent",
            name="a",
            digest="",
            input=Task("", task.input, (), task.context, history).as_input(),
        )
        for event in (started, events.StepCompleted(value=random_value(draw))):
            row, texts = pack(event), {}
            waiting = [row.texts]
            for each in waiting:
                texts |= each
                waiting += [e.parts for e in each.values() if isinstance(e, TextWithParts)]

            assert unpack("", row, Unpacker(texts.__getitem__, SharedValueCache())) == event


@pytest.mark.sqlite_only
async def test_a_pickled_event_has_no_secret_of_the_runtime(runtime):
    def count(task):
        return len(task.context)

    made = runtime(two_fan_outs(count, lambda item: noise(item, 3000)), secrets=[SECRET])
    seen = [event async for event in made.stream("both", input={"items": [1]})]

    pickled = pickle.dumps(seen)

    assert SECRET.encode() not in pickled
    assert pickle.loads(pickled) == seen


@pytest.mark.sqlite_only
@pytest.mark.parametrize("turns", [1, 5])
async def test_earlier_calls_can_be_changed_only_in_a_copy(runtime, turns):
    async def editor(task, ctx):
        with pytest.raises(TypeError, match="cannot be changed in place"):
            task.history[1].calls[0].arguments["cards"].append("5555")
        history = copy.deepcopy(task.history)
        await ctx.call("clerk", "As it is.", history=history)
        history[1].calls[0].arguments["cards"][0] = "####"
        await ctx.call("clerk", "Masked.", history=history, name="masked")

    def look_up(cards: list[str]) -> str:
        return "found"

    def reply(request):
        return "Done." if request.messages[-1].role == "tool" else call("look_up", cards=["4444"])

    made = runtime(covey.ModelAgent("clerk", tools=[look_up], model=ScriptedModel(reply)), editor)
    for _ in range(turns):
        await made.run("clerk", "Hello.", session="s")

    outcome = await made.run("editor", session="s")

    started = next(e for e in await made.events(outcome.run) if e.step == "editor/masked")
    assert started.input["history"][1]["calls"][0]["arguments"] == {"cards": ["####"]}
