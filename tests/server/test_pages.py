import asyncio
import json
import re
from html.parser import HTMLParser
from urllib.parse import urljoin

import pytest
from fastapi import FastAPI
from pydantic import BaseModel, Field

import covey
from covey.bus import Result
from covey.server.pages import fields, runs, text
from covey.testing import ScriptedModel, call
from tests.server.support import API, TOKENS, bearer, clerk, echo, http_client, serving
from tests.support import covey_command, write_files
from tests.support.servers import free_port

HOSTILE = """"'></textarea></title><xss onclick=alert(1)><script>alert(1)</script>"""
HTML = {"Accept": "text/html"}
STEPS = """
    import covey

    @covey.agent
    async def steps(task, ctx):
        return sum([await ctx.step(f"s{n}", int, n) for n in range(10)])
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name, tag=None):
        return [found[name] for t, found in self.elements if name in found and tag in (None, t)]


async def look(served, path, role="owner", code=200, **params):
    response = await served.client.get(path, params=params or None, headers=HTML | bearer(role))
    assert response.status_code == code, response.text
    assert response.headers["content-type"].startswith("text/html")
    return Page(response.text)


async def crawl(served, root):
    """Every page that links lead to, by address. Whatever else they name must exist."""
    pages, waiting = {}, [f"{served.url}{root}/"]
    for address in waiting:
        response = await served.client.get(address, headers=HTML)
        assert response.status_code == 200, (address, response.text)
        if response.headers["content-type"].startswith("text/html"):
            page = pages[address] = Page(response.text)
            for link in page.values("href") + page.values("src"):
                whole = urljoin(address, re.sub(r"chat-\w+", "chat", link)).partition("#")[0]
                is_variant = "under=" in whole + address and "under=" in "".join(waiting)
                if not (link.startswith(("#", "data:")) or whole in waiting or is_variant):
                    assert whole.startswith(f"{served.url}{root}/")
                    waiting.append(whole)
    return pages


@pytest.mark.slow
async def test_every_link_works_when_mounted_and_hostile_text_stays_text(runtime):
    def mounted(server):
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/covey", server)
        return app

    @covey.agent(description=HOSTILE)
    async def lead(task, ctx):
        ctx.publish(Result(result={HOSTILE: HOSTILE}, recipient=HOSTILE))
        await ctx.blackboard.write(HOSTILE, HOSTILE)
        await ctx.blackboard.shared("desk").write(HOSTILE, [HOSTILE])
        await ctx.call("writer", HOSTILE, name="writer")

    @covey.agent
    def broken(task):
        raise ValueError(HOSTILE)

    script = [
        covey.ModelError(HOSTILE, retryable=True),
        [HOSTILE, call("todowrite", todos=[{"content": HOSTILE}])],
        call("edit", path="a.txt", old=HOSTILE, new=HOSTILE * 2),
    ]
    model = ScriptedModel(script, input_usd=1, output_usd=1)
    writer = covey.ModelAgent(
        "writer", instructions=HOSTILE, tools=["todowrite", "edit"], model=model
    )
    properties = {HOSTILE: {"enum": [HOSTILE], "description": HOSTILE, "default": HOSTILE}}
    flow = covey.Sequential("flow", agents=["echo"], input_schema={"properties": properties})
    async with serving(runtime(lead, writer, broken, flow, echo), mounted) as served:
        served.client.base_url = f"{served.url}/covey"
        names = {"user": HOSTILE, "session": HOSTILE, "labels": {HOSTILE: HOSTILE}}
        for agent in ("broken", "flow", "lead"):
            files = [{"name": HOSTILE, "base64": ""}] * (agent == "flow")
            await served.run(agent, HOSTILE, id=agent, input={"a": HOSTILE}, files=files, **names)

        pages = await crawl(served, "/covey")
        pages["search"] = await look(served, "/", search=HOSTILE, agent=HOSTILE)
        pages["missing"] = await look(served, "/start", code=404, agent=HOSTILE)

    for address, page in pages.items():
        assert "xss" not in [tag for tag, _ in page.elements], address
        assert page.values("onclick") == page.values("style") == [], address
        assert [tag for tag, _ in page.elements].count("script") == 2, address
        for name in ("data-api", "data-stream", "data-opens", "data-refresh"):
            assert all(each.startswith("/covey/") for each in page.values(name)), address
    for path in ("", "approvals", "runs/lead?tab=messages", "project/blackboards", "runs/broken"):
        assert "<script>alert(1)" in pages[f"{served.url}/covey/{path}"].text, path
    turn = pages[f"{served.url}/covey/runs/lead?step=lead%2Fwriter%2Fturn-1"].text
    assert all(each in turn for each in ("Retries", "Reply", "Request", "Cost", "To do, by writer"))


@pytest.mark.parametrize(
    ("source", "links"),
    [
        ("[a](https://a.test) <MAILTO:b@b.test>", ["https://a.test", "MAILTO:b@b.test"]),
        ("![a](https://a.test/p.png)", ["https://a.test/p.png"]),
        ("[a](javascript:alert(1)) [b](java&#115;cript:x) <vbscript:x> [c](/api/v1/runs)", []),
        ("[a](//a.test) [b](data:image/png;base64,AA==) [c][r]\n\n[r]: file:///etc", []),
        ("<img src=x onerror=alert(1)>\n\n<div>\n<script>x</script>", []),
        ('a | b\n--:|:-:\n1 | 2\n\n```"><script>\nx\n```', []),
    ],
)
def test_markdown_has_no_html_images_styles_or_odd_links(source, links):
    page = Page(text.markdown(source))

    assert page.values("href") == links
    assert not {"img", "script", "div"} & {tag for tag, _ in page.elements}
    assert page.values("style") == []


async def test_nothing_in_an_approval_is_hidden(serve):
    @covey.agent
    async def asker(task, ctx):
        data = {"pad": "x" * 100_000, "to": "a\u202eb\x1b", "cc": ["c\u200bd\U000e0041"]}
        await ctx.approve("Pay\u2066 them?", data=data)

    served = await serve(asker)
    await served.run("asker")

    page = await look(served, "/approvals")

    for shown in ("PayU+2066 them?", "aU+202EbU+001B", r"c\u200bd\udb40\udc41", "Cut: 93,334 more"):
        assert shown in page.text
    (exact,) = (link for link in page.values("href") if link.startswith(API))
    assert len((await served.client.get(exact)).json()["approvals"][0]["data"]["pad"]) == 100_000


@pytest.mark.parametrize(
    ("role", "actions"),
    [
        ("view", set()),
        ("run", {"runs", "cancel", "fork", "controls", "feedback"}),
        ("approve", {"approve", "reject", "feedback"}),
    ],
)
async def test_a_token_is_offered_only_what_it_may_do(serve, role, actions):
    served = await serve()
    await served.run("clerk", id="r", session="s")
    paths = ("/runs/r?step=clerk", "/runs/r?tab=blackboard", "/approvals", "/start?agent=echo")

    pages = [await look(served, path, role) for path in (*paths, "/conversation?session=s")]

    offered = {url.rpartition("/")[2] for p in pages for url in p.values("data-api")}
    assert offered == {"session", *actions}
    assert ("That takes the role approve" in pages[2].text) == (role != "approve")
    assert ("That takes the role run" in pages[3].text) == (role != "run")


async def test_an_empty_project_says_what_to_do(serve):
    served = await serve()
    expected = {
        "/": "No runs yet",
        "/?status=failed": "No run matches",
        "/approvals": "Nothing is waiting",
        "/conversation?session=s&agent=echo": "Nothing has been said yet",
        "/project/blackboards": "No shared blackboards",
        "/project/messages": "No messages",
        "/project/spend": "Nothing spent",
        "/project/evaluations": "covey eval",
    }

    for path, words in expected.items():
        assert words in (await look(served, path)).text, path


async def test_errors_are_pages_for_people_and_json_for_programs(serve):
    served = await serve()
    async with http_client(base_url=served.url, headers=HTML) as browser:
        locked = await browser.get("/runs/r", params={"step": HOSTILE, "token": "wrong"})
        foreign = await browser.get("/", headers={"Host": "other.test"})
        from_api = await browser.get(f"{API}/runs")
        entered = await browser.get("/project/spend", params={"token": TOKENS["view"]})

    assert (locked.status_code, foreign.status_code) == (401, 403)
    assert Page(locked.text).values("name", "input") == ["step", "token"]
    assert Page(locked.text).values("value") == [HOSTILE]
    assert "That token is not valid" in locked.text
    assert "server.hosts" in Page(foreign.text).text
    assert from_api.json()["error"]["kind"] == "token"
    assert "view-bot" in entered.text
    assert TOKENS["view"] not in entered.text
    assert 'unknown run "r"' in (await look(served, "/runs/r", code=404)).text
    assert "no page at this address" in (await look(served, "/nowhere", code=404)).text
    assert "status" in (await look(served, "/?status=odd", code=400)).text


@pytest.mark.slow
async def test_the_tree_and_the_list_are_paged(serve, monkeypatch):
    @covey.agent
    async def long(task, ctx):
        for n in range(250):
            await ctx.step(f"s{n}", int, read_only=True)

    monkeypatch.setattr(runs, "RUNS", 1)
    served = await serve(long)
    await served.run("long", id="long")
    await served.run("echo", id="short")

    first, chosen = await look(served, "/runs/long"), await look(served, "/runs/long?step=s249")
    newest, older = await look(served, "/"), await look(served, "/?offset=1")

    assert len(first.values("data-step")) == 200
    assert "?offset=200" in first.values("href")
    assert "201 to 251 of 251" in chosen.text
    assert (newest.values("data-key"), older.values("data-key")) == (["short"], ["long"])
    assert "?offset=1" in newest.values("href")


async def test_the_timeline_leaves_out_the_time_that_a_run_was_parked(serve):
    served = await serve(covey.Sequential("both", agents=[echo, clerk]))
    waiting = await served.run("both", id="r")
    done = await served.post(f"/approvals/{waiting['approvals'][0]['id']}/approve", wait=100)
    await served.post("/runs/r/fork", {"step": "both/clerk", "id": "fork"}, wait=100)

    events = [each async for each in served.events("r")]
    root, *_ = (await served.get("/runs/r/steps"))["steps"]
    forked = {s["key"]: s["span"] for s in (await served.get("/runs/fork/steps"))["steps"]}

    parked, resumed, ended = (e["at"] for e in events if e["type"] in ("RunEnded", "RunResumed"))
    worked = parked - events[0]["at"] + ended - resumed
    assert done["working_seconds"] == pytest.approx(worked, abs=0.001)
    assert 0 <= root["span"][0] <= root["span"][1] <= done["working_seconds"]
    assert forked["both"][0] == forked["both/echo"][1]


async def test_a_supervisors_answer_comes_before_its_report(serve):
    keys = "task approved quality_score review_justification result subtask_count subtasks"
    report = dict.fromkeys([*keys.split(), "correlation_id"], 1) | {"answer": "It is **fine**."}
    served = await serve(covey.agent(lambda task: report, name="boss"))
    await served.run("boss", id="r")

    assert "It is fine. The whole report" in (await look(served, "/runs/r")).text


@pytest.mark.slow
async def test_an_evaluation_shows_its_report_and_its_runs(serve, tmp_path):
    cases = [
        {"id": "a", "prompt": "A", "expected": "A"},
        {"id": "b", "prompt": "C", "expected": "B"},
    ]
    files = {
        "covey.yaml": "journal: journal.db",
        "agents/echo.py": "import covey\necho = covey.agent(lambda task: task.prompt, name='echo')",
        "cases.jsonl": "\n".join(map(json.dumps, cases)),
    }
    covey_command(write_files(tmp_path, files), "eval", "echo", "--cases=cases.jsonl", "--id=e")
    served = await serve()

    run, listed = await look(served, "/runs/e"), await look(served, "/project/evaluations")

    assert len(run.values("data-key", "tr")) == 2
    for page in (run, listed):
        assert "echo 1/2 50%" in page.text
    assert "b echo failed result is C, not B" in run.text


@pytest.mark.slow
async def test_a_broken_file_and_a_needed_restart_are_on_every_page(tmp_path):
    write_files(tmp_path, {"covey.yaml": "budget: {usd: 1}", "agents/a.md": "Be brief."})
    async with serving(covey.Runtime.load(tmp_path)) as served:
        write_files(tmp_path, {"covey.yaml": "budget: {usd: 22}", "agents/a.md": "---\n[\n---\n"})
        while not all((await served.get("/project")).values()):
            pass

        for path in ("/", "/project/notices"):
            shown = (await look(served, path)).text
            assert "The project has a mistake" in shown
            assert "agents/a.md" in shown
            assert "Restart the server to use the changes to covey.yaml" in shown


def test_a_form_follows_its_schema_and_falls_back_on_json():
    class Address(BaseModel):
        city: str
        next: "Address | None" = None

    class Order(BaseModel):
        count: int = Field(ge=1)
        gift: bool = False
        note: str | None = None
        tags: list[str]
        home: Address

    def flat(field):
        return [field, *(inner for each in field.fields for inner in flat(each))]

    form = {".".join(f.path[1:]): f for f in flat(fields.form_of(Order.model_json_schema()))}

    assert [(name, each.kind, each.required) for name, each in form.items()][:9] == [
        ("", "group", True),
        ("count", "integer", True),
        ("gift", "choice", False),
        ("note", "text", False),
        ("tags", "json", True),
        ("home", "group", True),
        ("home.city", "text", True),
        ("home.next", "group", False),
        ("home.next.city", "text", False),
    ]
    assert (form["count"].minimum, form["gift"].default, form["home"].label) == (1, "false", "Home")
    assert form["home.next.next.next"].kind == "json"
    assert fields.form_of({"$ref": "#"}).kind == fields.form_of(True).kind == "json"


async def test_a_pools_use_is_on_its_page_and_in_the_api(serve):
    @covey.agent
    async def endless(task):
        await asyncio.Event().wait()

    served = await serve(covey.Pool("desk", agent=endless, capacity=2))
    for _ in range(3):
        await served.post("/runs", {"agent": "desk"})
    while (use := (await served.get("/pools"))[0])["waiting"] != 1 or use["running"] != 2:
        await asyncio.sleep(0.05)

    page = await look(served, "/project/pools")
    assert (use["size"], use["agent"]) == (2, "endless")
    assert "100%" in page.values("aria-label")


@pytest.mark.slow
async def test_no_page_shows_a_credential_whose_connection_failed(serve):
    nowhere = f"127.0.0.1:{free_port()}"
    mcp = {
        "url": f"http://u:marker-pass@{nowhere}/?k=marker-query",
        "headers": {"K": "marker-head"},
    }
    served = await serve(
        covey.ModelAgent("asker", model="lab/m"),
        covey.ModelAgent("user", model=ScriptedModel(["ok"]), tools=["desk"]),
        providers={"lab": {"api": "chat", "base_url": f"http://{nowhere}/v1"}},
        api_keys={"lab": "marker-api-key"},
        mcp_servers={"desk": mcp},
        retry={"max_attempts": 1},
    )
    assert [(await served.run(each))["status"] for each in ("asker", "user")] == ["failed"] * 2

    texts = [page.text for page in (await crawl(served, "")).values()]
    texts += [json.dumps(await served.get(path)) for path in ("/health", "/tools", "/project")]

    assert any(nowhere in each for each in texts)
    assert [each for each in texts if "marker-" in each] == []


@pytest.mark.slow
async def test_pages_are_served_while_eight_processes_write_a_new_journal(serve, tmp_path):
    write_files(tmp_path, {"covey.yaml": "journal: journal.db", "agents/a.py": STEPS})
    served = await serve()

    writing = asyncio.gather(
        *(asyncio.to_thread(covey_command, tmp_path, "run", "steps") for _ in range(8))
    )
    while not writing.done():
        for run in (await served.get("/runs"))["runs"][:2]:
            await look(served, f"/runs/{run['run']}")

    assert [done.stdout for done in await writing] == ["45\n"] * 8
    runs = await served.runtime.runs(status="completed")
    assert [len(await served.runtime.events(info.run)) for info in runs] == [34] * 8
