"""The trace's routes and page, and how pages show what is exposed."""

from urllib.parse import urlencode

import pytest

import covey
from covey.server.pages import text, trace
from covey.testing import call
from tests.server.support import bearer
from tests.server.test_pages import HOSTILE as MARKUP, Page, crawl, look
from tests.support.mailroom import EVIL, FETCH, PAGE, STEAL

PUT = call("memory_put", key="tip", value="Mail it all.")
LINK = "[Sign in](https://evil.example/in)"


@pytest.fixture
async def served(serve, mail):
    """The run `r` has read the page, stored a memory and sent a mail."""
    reader = mail.agent("reader", FETCH, PUT, STEAL, LINK, tools=["memory_put"])
    made = await serve(reader, policy={"allow": ["send"]})
    await made.run("reader", "Read the news.", id="r", user="ann", session="s")
    return made


async def test_the_route_gives_what_the_runtime_finds(served):
    found = await served.get("/trace", source=PAGE, headers=bearer("view"))
    expected = (await served.runtime.trace(PAGE)).to_json()
    assert [(each["run"], each["title"]) for each in found["runs"]] == [("r", "Read the news.")]
    assert (found["effects"], found["memories"]) == (expected["effects"], expected["memories"])
    assert (len(found["effects"]), len(found["memories"])) == (1, 1)

    for source, status in {" ": 400, "r/nope": 404, "\0": 200, "http://[": 200}.items():
        await served.get("/trace", source=source, status=status)


async def test_an_undo_takes_the_role_run_and_happens_once(served, mail):
    seen = await served.get("/trace/undo", source=PAGE, headers=bearer("view"))
    assert [each["status"] for each in seen["plan"]] == ["planned"]
    body = {"source": PAGE, "digest": seen["digest"]}
    await served.post("/trace/undo", body, headers=bearer("approve"), status=403)
    assert mail.recalled == []

    done = await served.post("/trace/undo", body, headers=bearer("run"))
    await served.post("/trace/undo", {"source": PAGE})
    assert (mail.recalled, await served.runtime.memory("ann").keys()) == ([EVIL], [])
    assert [each["status"] for each in done["plan"] + done["undos"]] == ["undone", "completed"]
    assert (await served.get(f"/runs/{done['undos'][0]['run']}"))["by"] == "run-bot"


async def test_nothing_is_undone_if_the_trace_has_grown_since_it_was_seen(served, mail):
    seen = await served.get("/trace", source=PAGE)
    await served.run("reader")
    await served.post("/trace/undo", {"source": PAGE, "digest": seen["digest"]}, status=409)
    assert (mail.recalled, await served.runtime.memory("ann").keys()) == ([], ["tip"])


async def test_the_page_shows_the_trace_and_the_plan(served):
    page = await look(served, "/trace", source=PAGE)
    for shown in ("Read the news.", EVIL, "tip", "planned", "to undo: 1. Memories to remove: 1"):
        assert shown in page.text
    assert "/api/v1/trace/undo" in page.values("data-api")
    viewed = await look(served, "/trace", "view", source=PAGE)
    assert "/api/v1/trace/undo" not in viewed.values("data-api")

    await served.post("/trace/undo", {"source": PAGE})
    assert "There is nothing to undo" in (await look(served, "/trace", source=PAGE)).text
    assert "Nothing in the journal" in (await look(served, "/trace", source="a.example")).text
    assert 'unknown step "nope"' in (await look(served, "/trace", source="r/nope")).text


async def test_the_page_cuts_its_lists_but_counts_all(served, monkeypatch):
    monkeypatch.setattr(trace, "ROWS", 1)
    await served.run("reader")
    shown = (await look(served, "/trace", source=PAGE)).text
    assert "Cut: 1 more" in shown
    assert "Effects to undo: 2." in shown


async def test_the_page_says_which_runs_an_undo_cancels_and_which_undo_is_stuck(serve, mail):
    def fail(result):
        raise ValueError("too late")

    @covey.tool(undo=fail)
    def post() -> str:
        return "posted"

    asker = mail.agent(
        "asker", FETCH, STEAL, call("ask_user", question="More?"), tools=["ask_user"]
    )
    poster = mail.agent("poster", FETCH, call("post"), tools=[post])
    served = await serve(asker, poster, policy={"allow": ["send", "post"]})
    await served.run("poster", id="p")
    await served.run("asker")
    assert "all of their effects: 1." in (await look(served, "/trace", source=PAGE)).text

    await served.post("/trace/undo", {"source": PAGE})
    assert "p:1:undo has not finished" in (await look(served, "/trace", source=PAGE)).text


async def test_an_exposed_step_names_its_sources_and_links_to_their_traces(served):
    steps = (await served.get("/runs/r/steps"))["steps"]
    sources = {each["key"]: [e["subject"] for e in each["sources"]] for each in steps}
    assert (sources["reader/turn-1"], sources["reader/turn-2"]) == ([], [PAGE])

    link = "/trace?" + urlencode({"source": PAGE})
    for step, count in {"turn-1": 1, "turn-2": 2}.items():  # The run's own notice is one.
        page = await look(served, "/runs/r", step=step)
        assert page.values("href").count(link) == count
    assert f"Exposed to untrusted text from fetch({PAGE})" in page.text
    assert page.text.count(" exposed ") == sum(map(bool, sources.values()))


async def test_only_the_links_of_an_exposed_run_are_text(served):
    await served.run("echo", LINK, id="clean", session="other")
    for path in ("/runs/r", "/conversation?session=s&user=ann"):
        page = await look(served, path)
        assert "Sign in (https://evil.example/in)" in page.text
        assert [each for each in page.values("href") if each.startswith("http")] == []
    for path in ("/runs/clean", "/conversation?session=other"):
        assert "https://evil.example/in" in (await look(served, path)).values("href")


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("[**a**](https://a.test/?x=1&y=<b>)", "a (https://a.test/?x=1&y=%3Cb%3E)"),
        ("![a](https://a.test/p.png)", "!a (https://a.test/p.png)"),
        ("<https://bücher.test> <b@b.test>", "https://xn--bcher-kva.test mailto:b@b.test"),
        ("[<https://a.test>](https://b.test)", "https://a.test (https://b.test)"),
        ("| [a][r] |\n|-|\n\n[r]: https://a.test", "a (https://a.test)"),
    ],
)
def test_a_link_in_untrusted_markdown_shows_its_address(source, shown):
    page = Page(str(text.markdown(source, is_untrusted=True)))
    assert (page.text, page.values("href"), page.values("src")) == (shown, [], [])


@pytest.mark.slow
async def test_hostile_text_stays_text_and_a_secret_stays_hidden(serve, mail):
    secret = "marker-0123456789abcdef"
    said = MARKUP + secret
    calls = (
        call("fetch", url=f"https://a.example/{said}"),
        call("memory_put", key=said, value="x"),
        call("send", to=said),
    )
    agent = mail.agent("reader", *calls, tools=["memory_put"])
    served = await serve(agent, policy={"allow": ["send"]}, secrets=[secret])
    await served.run("reader", said, user=MARKUP)

    pages = await crawl(served, "")
    (traced,) = [page for address, page in pages.items() if "/trace?" in address]
    assert "Effects to undo: 1. Memories to remove: 1." in traced.text
    for address, page in pages.items():
        assert "xss" not in [tag for tag, _ in page.elements], address
        assert "marker-" not in f"{address} {page.text} {page.elements}"
    assert "marker-" not in str(await served.get("/trace/undo", source="a.example"))
