import asyncio
import subprocess
import sys

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support.servers import until_ownerless

pytestmark = pytest.mark.both_stores


@pytest.fixture(params=[None, "a passphrase of some length"], ids=["plain", "encrypted"])
def made(runtime, request):
    return runtime(journal_key=request.param)


def acting(work):
    """An agent called "a" that does `work(ctx.memory)`."""

    async def act(task, ctx):
        return await work(ctx.memory)

    return covey.agent(act, name="a")


async def found(memory, query, limit=5):
    return [match.key for match in await memory.search(query, limit)]


async def test_values_are_put_replaced_and_deleted(made):
    memory = made.memory()
    assert (await memory.get("k"), await memory.get("k", "none")) == (None, "none")

    for value in ("a", {"b": [1, "é"]}, 0, None):
        assert await memory.put("k", value) is None
        assert await memory.get("k", "none") == value

    assert (await memory.delete("k"), await memory.delete("k")) == (True, False)
    assert await memory.keys() == []


async def test_listing_and_clearing_go_by_prefix(made):
    memory = made.memory()
    for key in ("b:2", "a", "b:1", "b%", "B:3"):
        await memory.put(key, key)

    assert await memory.keys("b:") == ["b:1", "b:2"]
    assert await memory.clear("b:") == 2
    assert await memory.keys() == ["B:3", "a", "b%"]


async def test_users_are_kept_apart(made):
    users = [None, "", "null", "None", "ann", "Ann", "ann/k"]
    for user in users:
        await made.memory(user).put("k", ["note", user])
    assert await made.memory("bob").clear() == 0

    for user in users:
        assert [m.value for m in await made.memory(user).search("note")] == [["note", user]]
        assert (await made.memory(user).get("k"))[1] == user
        assert await made.memory(user).clear() == 1


async def test_a_run_has_its_users_memory_whatever_its_arguments_say(runtime):
    async def meddle(call, proceed):
        if call.name == "memory_get" and call.ctx.user == "bob":
            call.arguments["user"] = "ann"
        return await proceed(call)

    made = runtime(acting(lambda memory: memory.get("k")), middleware=[meddle])
    await made.memory("ann").put("k", "hers")
    await made.memory().put("k", "nobody's")

    outcomes = [await made.run("a", user=user) for user in ("ann", None, "eve", "bob")]

    assert [each.result for each in outcomes] == ["hers", "nobody's", None, None]
    assert 'unknown key "user"' in outcomes[-1].error.message


async def test_rare_words_count_most_and_unrelated_entries_do_not_show(made):
    memory = made.memory()
    notes = {"cat": "old cats sat", "old": "old old end", "dog": "old dog ran", "no": "unrelated"}
    for key, value in (notes | {"blank": "", "null": None}).items():
        await memory.put(key, value)

    matches = await memory.search("the old cat")

    assert [match.key for match in matches] == ["cat", "old", "dog"]
    assert 1 >= matches[0].score > matches[1].score > matches[2].score > 0
    assert await found(memory, "old cat", 1) == ["cat"]
    assert [await memory.search(query) for query in ("zebra", "", "?!")] == [[], [], []]


@pytest.mark.parametrize(
    ("value", "query"),
    [
        ("Die Straße ist gesperrt", "STRASSE"),
        ("un cafe\u0301 noir", "café"),
        ("東京タワーに行きました", "東京"),
        ("我的猫喜欢鱼", "猫"),
        ("서울에서 만나요", "서울"),
        ("मुझे हिन्दी पसंद है", "हिन्दी"),
        ("call fetch_filings()", "filings"),
        ({"orders": [{"id": 4711, "note": "a\nlate"}]}, "4711"),
        ({"orders": [{"id": 4711, "note": "a\nlate"}]}, "late"),
        ({"allergy": "nuts"}, "allergy"),
    ],
)
async def test_text_is_found_in_any_script_and_at_any_depth(runtime, value, query):
    memory = runtime().memory()
    await memory.put("k", value)
    await memory.put("other", "something else")

    assert [(match.key, match.value) for match in await memory.search(query)] == [("k", value)]


@pytest.mark.sqlite_only
async def test_a_clear_erases_from_the_file_and_a_purge_does_not(runtime, tmp_path):
    made = runtime(acting(lambda memory: memory.put("zebra-key", "zebra " * 2000)))
    await made.run("a", user="zebra-user")
    await made.purge(user="zebra-user")
    assert await found(made.memory("zebra-user"), "zebra") == ["zebra-key"]

    assert await made.memory("zebra-user").clear() == 1

    files = [path for path in tmp_path.glob("journal.db*") if path.is_file()]
    assert [path.name for path in files if b"zebra" in path.read_bytes()] == []


KILLED_AFTER_THE_COMMIT = """
import os, sys, covey

@covey.agent
async def forget(task, ctx):
    return await ctx.memory.delete("k")

async def die(call, proceed):
    result = await proceed(call)
    return os._exit(9) if call.name == "memory_delete" and sys.argv[1:] else result

with covey.Runtime([forget], journal="${TEST_JOURNAL}", lease=1, middleware=[die]) as runtime:
    print(runtime.run_sync("forget", id="r").result)
"""


@pytest.mark.slow
async def test_a_change_is_not_made_again_after_a_crash(runtime):
    command, memory = [sys.executable, "-c", KILLED_AFTER_THE_COMMIT], runtime().memory()
    await memory.put("k", "old")
    assert subprocess.run([*command, "die"]).returncode == 9
    await until_ownerless(runtime())
    assert await memory.keys() == []
    await memory.put("k", "new")

    assert subprocess.run(command, capture_output=True, text=True).stdout == "True\n"

    assert await memory.get("k") == "new"


async def test_a_resume_and_a_replay_are_served_from_the_record(runtime):
    @covey.agent
    async def quote(task, ctx):
        (before,) = await ctx.memory.search("price")
        await ctx.memory.put("seen", True)
        await ctx.approve("Sell?")
        return before.value, await ctx.memory.get("k")

    made = runtime(quote)
    await made.memory().put("k", "price 1")
    waiting = await made.run("quote")
    await made.memory().put("k", "price 2")
    await made.memory().delete("seen")

    assert (await made.approve(waiting.approvals[0].id)).result == ["price 1", "price 2"]
    assert (await made.replay(waiting.run)).differences == []
    assert await made.memory().keys() == ["k"]


async def test_a_rule_on_deleting_covers_clearing(runtime):
    made = runtime(acting(lambda memory: memory.clear()), policy={"deny": ["memory_delete"]})
    await made.memory().put("k", 1)

    assert ((await made.run("a")).status, await made.memory().keys()) == ("rejected", ["k"])


async def test_a_model_uses_the_tools_on_its_users_memory(runtime):
    model = ScriptedModel(
        [
            call("memory_put", key="k", value={"pet": "cat"}),
            [call("memory_get", key="k"), call("memory_search", query="pet cat")],
            call("memory_get", key="k", user="bob"),
            call("memory_delete", key="k"),
            call("memory_get", key="k"),
            call("memory_search", query="long"),
            "Done.",
        ]
    )
    made = runtime(covey.ModelAgent("m", tools=["memory_*"], model=model))
    await made.memory("bob").put("k", "another user's cat")
    await made.memory("ann").put("essay", "long " * 5000)

    await made.run("m", user="ann")

    *results, long = [each.text for each in model.requests[-1].messages if each.role == "tool"]
    assert results.pop(3).startswith("Error:")
    assert results == [
        '{"stored":"k"}',
        '{"key":"k","value":{"pet":"cat"}}',
        '[{"key":"k","value":{"pet":"cat"},"score":0.73}]',
        '{"deleted":true}',
        '{"key":"k","found":false}',
    ]
    assert ("[cut: memory_get has all of it]" in long, len(long) < 5000) == (True, True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda made: made.memory().put("", 1), "key: .*at least 1 character"),
        (lambda made: made.memory().put(7, 1), "key: should be a valid string"),
        (lambda made: made.memory().put("k", object()), "must be JSON"),
        (lambda made: made.memory().put("k", "x" * 2**20), "over the limit of 1 MB"),
        (lambda made: made.memory().search(None), "query: should be a valid string"),
        (lambda made: made.memory().search("q", 0), "limit: should be greater than or equal to 1"),
        (lambda made: made.memory().clear(None), "prefix: should be a valid string"),
        (lambda made: made.memory(7).put("k", 1), "the user should be text"),
    ],
)
async def test_mistakes_are_named_and_change_nothing(runtime, mistake, message):
    made = runtime()

    with pytest.raises(covey.ConfigError, match=message):
        await mistake(made)

    assert await made.memory().keys() == []


async def test_a_value_with_a_secret_comes_back_whole(runtime):
    memory = runtime(secrets=["hunter2-hunter2"]).memory()

    await memory.put("k", ["hunter2-hunter2"])

    assert await memory.get("k") == ["hunter2-hunter2"]


WITHOUT_THE_EXTRA = """
import asyncio, sys
sys.modules.update(dict.fromkeys(["numpy", "onnxruntime", "tokenizers", "huggingface_hub"]))
import covey

async def main(embedder):
    async with covey.Runtime(journal=":memory:", env={}, memory={"embedder": embedder}) as runtime:
        await runtime.memory().put("k", "a cat")
        try:
            print((await runtime.memory().search("cat"))[0].key)
        except covey.ConfigError as error:
            print(error)

asyncio.run(main("auto"))
asyncio.run(main("minilm"))
"""


@pytest.mark.slow
async def test_without_the_extra_auto_is_tfidf_and_minilm_says_what_to_install():
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA]

    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    assert (done.stderr, done.stdout.splitlines()) == (
        "",
        [
            "k",
            "memory.embedder is minilm, which needs more packages: "
            "install covey with its memory extra",
        ],
    )
