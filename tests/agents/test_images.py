"""A model sees the images that tools return."""

import json
import zlib

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.emulator import Emulator, Say
from tests.support.servers import sql


def png(n, size=600):
    return covey.File(f"{n}.png", b"\x89PNG\r\n" + str(n).encode().ljust(size, b"."))


@covey.tool(read_only=True)
def look(n: int, size: int = 600):
    return [png(n, size), f"View {n}."] if n % 2 else png(n, size)


VIEWER = covey.ModelAgent("viewer", tools=[look])


def shown(request):
    return [file.name for message in request.messages for file in message.files]


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("anthropic/claude-sonnet-5-6", ""),
        ("openai/gpt-6.2-sol", "/v1"),
        ("lab/qwen3-vl", "/v1"),
        ("openrouter/anthropic/claude-sonnet-5.6", "/api/v1"),
    ],
)
async def test_every_format_carries_them_and_goes_on_when_old_ones_are_dropped(
    runtime, model, path
):
    provider = model.partition("/")[0]
    with Emulator() as emulator:
        pairs = ([("look", {"n": n}), ("look", {"n": n + 1})] for n in range(1, 14, 2))
        emulator.script(*(Say(calls=pair, thinking="Hm.") for pair in pairs), "Done.")
        providers = {provider: {"base_url": emulator.url + path}}
        rt = runtime(VIEWER, model=model, providers=providers, api_keys={provider: "none"})

        assert (await rt.run("viewer")).result == "Done."

    assert emulator.refusals == []
    counts = [sum(len(said.files) for said in seen.messages) for seen in emulator.requests]
    assert counts == [0, 2, 4, 6, 8, 10, 3, 5]
    assert emulator.requests[1].messages[2].text == "View 1."


async def test_the_journal_has_each_once_and_a_replay_sees_the_same(runtime, tmp_path):
    model = ScriptedModel([*(call("look", n=n) for n in range(12)), "Done."])
    rt = runtime(VIEWER, model=model)

    outcome = await rt.run("viewer")

    assert shown(model.requests[-1]) == ["8.png", "9.png", "10.png", "11.png"]
    assert model.requests[-1].messages[4].text.startswith("View 1.\n[An image was here.")
    assert (await rt.replay(outcome.run)).differences == []
    bodies = [body for (body,) in sql(tmp_path / "journal.db", "SELECT body FROM texts")]
    stored = str([each if isinstance(each, str) else zlib.decompress(each) for each in bodies])
    stored += str(sql(tmp_path / "journal.db", "SELECT data FROM events"))
    assert [stored.count(png(n).base64) for n in range(12)] == [1] * 12


@pytest.mark.slow
async def test_large_images_never_make_a_request_too_large(runtime):
    sizes = [3_500_000] * 4 + [4_000_000]
    model = ScriptedModel([*(call("look", n=n, size=s) for n, s in enumerate(sizes)), "Done."])

    await runtime(VIEWER, model=model).run("viewer")

    assert shown(model.requests[-1]) == ["1.png", "2.png", "3.png"]
    assert model.requests[-1].messages[-1].text == "[4.png is too large to show.]"


async def test_a_small_window_is_compacted_around_them(runtime):
    views = iter(range(8))

    def reply(request):
        assert request.tokens < 12_000
        if not request.tools:
            return "Notes."
        return "Done." if (n := next(views, None)) is None else call("look", n=n)

    model = ScriptedModel(reply, context=12_000)

    assert (await runtime(VIEWER, model=model).run("viewer")).result == "Done."
    assert shown(model.requests[-1])[-1] == "7.png"


@pytest.mark.parametrize("data", ["aGVsbG8=", "?a", 7])
async def test_what_only_looks_like_an_image_stays_json(runtime, data):
    value = {"name": "a.png", "media_type": "image/png", "base64": data}
    model = ScriptedModel([call("get"), "Done."])
    agent = covey.ModelAgent("a", tools=[covey.tool(lambda: value, name="get")])

    await runtime(agent, model=model).run("a")

    assert json.loads(model.requests[-1].messages[-1].text) == value
