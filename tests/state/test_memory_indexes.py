"""Indexes follow the journal, and vectors stay with the embedder and the value they came from."""

import asyncio
import random

import pytest

import covey

pytestmark = pytest.mark.both_stores


class Counting:
    """A dimension for each of its words, and a vector for each line."""

    def __init__(self, *words):
        self.name, self.words, self.texts = "-".join(words), words, []

    def embed(self, texts):
        self.texts += texts
        return [[[*map(line.count, self.words)] for line in text.split("\n")] for text in texts]


@pytest.fixture(params=["tfidf", "vectors"])
def searching(runtime, request):
    return runtime(embedder=Counting("cat", "dog") if request.param == "vectors" else None)


async def found(memory, query, limit=5):
    return [match.key for match in await memory.search(query, limit)]


async def fill(memory, values):
    await asyncio.gather(*(memory.put(key, value) for key, value in values.items()))


async def test_an_index_follows_what_another_runtime_does(searching, runtime):
    mine, theirs, held, dice = searching.memory(), runtime().memory(), {}, random.Random(1)

    for _ in range(150):
        key = str(dice.randrange(12))
        if value := dice.choice(["cat", "dog", "", None]):
            await theirs.put(key, value)
            held[key] = value
        else:
            await (theirs.delete(key) if value is None else theirs.put(key, value))
            held.pop(key, None)

        cats = {key for key in held if held[key] == "cat"}
        assert set(await found(mine, "cat", 20)) == cats


@pytest.mark.slow
async def test_an_index_that_has_missed_too_much_starts_again(searching, runtime):
    mine, other = searching.memory(), runtime()
    await fill(mine, {"gone": "cat", "kept": "cat dog"} | {str(n): "dog" for n in range(2500)})
    assert (await found(mine, "cat", 1), len(await found(mine, "dog", 1000))) == (["gone"], 1000)

    await other.memory().delete("gone")
    await fill(other.memory("busy"), dict.fromkeys(map(str, range(10_001)), 0))
    await other.memory("busy").clear()

    assert await found(mine, "cat", 1) == ["kept"]


async def test_many_users_and_many_event_loops_share_a_runtime(searching):
    async def work(thread):
        for n in range(40):
            for memory in (searching.memory(f"{thread}-{n}"), searching.memory()):
                await memory.put(str(thread), f"cat {n}")
                matches = await memory.search("cat")
                assert [m.value for m in matches if m.key == str(thread)] == [f"cat {n}"]

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, work(n)) for n in range(3)))

    assert await found(searching.memory("0-0"), "cat") == ["0"]


async def test_an_entry_is_embedded_once_and_only_when_it_is_searched(runtime):
    first, second = Counting("cat", "dog"), Counting("cat", "dog")
    memory = runtime(embedder=first).memory()
    assert await memory.search("cat") == []
    await fill(memory, {"a": "a cat", "b": "a dog"})
    assert first.texts == []

    await asyncio.gather(*(memory.search("cat") for _ in range(3)))
    await memory.put("c", "cat and dog")

    matches = await runtime(embedder=second).memory().search("cat")
    assert [(m.key, round(m.score, 2)) for m in matches] == [("a", 1), ("c", 0.71)]
    assert (sorted(first.texts), second.texts) == (
        ["a cat", "a dog", "cat", "cat", "cat"],
        ["cat", "cat and dog"],
    )


async def test_embedders_that_share_a_journal_never_mix(runtime):
    embedders = [Counting("cat", "dog"), Counting("dog", "cat"), Counting("eel", "dog", "cat")]
    embedders[2].name = embedders[0].name
    memories = [runtime(embedder=each).memory() for each in (*embedders, None)]

    for n, writer in enumerate(memories):
        await fill(writer, {f"cat{n}": "a cat", f"dog{n}": "a dog"})
        results = await asyncio.gather(*(found(memory, "cat") for memory in memories))
        assert results == [[f"cat{each}" for each in range(n, -1, -1)]] * 4

    assert [each.texts.count("a cat") for each in embedders] == [4, 4, 4]


async def test_a_put_during_indexing_does_not_get_the_old_values_vector(runtime):
    class Overtaken(Counting):
        async def embed(self, texts):
            if texts == ["a cat"]:
                await runtime().memory().put("k", "a dog")
            return super().embed(texts)

    memory = runtime(embedder=Overtaken("cat", "dog")).memory()
    await memory.put("k", "a cat")

    for each in (memory, runtime(embedder=Counting("cat", "dog")).memory()):
        assert (await found(each, "cat"), await found(each, "dog")) == ([], ["k"])


async def test_an_entry_of_many_parts_shows_once_with_its_best(runtime):
    memory = runtime(embedder=Counting("cat", "dog")).memory()
    await fill(memory, {"long": "dog\n" + "cat\n" * 50, "short": "cat dog", "far": "cat dog dog"})

    assert await found(memory, "cat", 2) == ["long", "short"]


async def test_a_search_in_a_run_keeps_to_the_call_timeout(runtime):
    class Stuck(Counting):
        async def embed(self, texts):
            await asyncio.Event().wait()

    made = runtime(embedder=Stuck("cat"), limits={"call_timeout": 0.05})
    await made.memory().put("k", "cat")

    outcome = await made.call_tool("memory_search", {"query": "cat"})

    assert outcome.error.kind == "call_timeout"


@pytest.mark.parametrize("answer", [None, [], [[]], [["a"]], [[float("nan")]], [[1], [1]]])
async def test_an_embedder_that_answers_wrongly_is_named(runtime, answer):
    embedder = Counting("cat")
    embedder.embed = lambda texts: answer
    memory = runtime(embedder=embedder).memory()
    await memory.put("k", "cat")

    with pytest.raises(covey.ConfigError, match='the embedder "cat" should return a vector'):
        await memory.search("cat")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedder": "tfidf"}, "should have a `name` and an `embed"),
        ({"memory": {"embedder": "bert"}}, "memory.embedder: unknown embedder"),
        ({"env": {"COVEY_EMBEDDER": "tf-idf"}}, 'COVEY_EMBEDDER: .* Did you mean "tfidf"'),
    ],
)
def test_mistaken_settings_are_named(settings, message):
    with pytest.raises(covey.ConfigError, match=message):
        covey.Runtime(**settings)
