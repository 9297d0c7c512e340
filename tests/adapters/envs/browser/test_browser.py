import asyncio
import json
import socket
import sys

import pytest

import covey
from covey.adapters import BrowserAgent
from covey.testing import ScriptedModel, call
from covey.testing.conformance import Basics, Streams, Structured
from tests.adapters.support import MODEL, Emulated, snippet
from tests.emulator import Say
from tests.support import until, write_files

pytestmark = pytest.mark.framework
ALLOWED = {"allow": ["browser.*"]}


def do(action, selector=None, **arguments):
    return {"action": action, **({"selector": selector} if selector else {}), **arguments}


def told(model, turn):
    """The results that the model had before this turn, counted from 0."""
    messages = model.requests[turn].messages
    last = max(n for n, message in enumerate(messages) if message.role == "assistant")
    return [message.text for message in messages[last + 1 :]]


class TestBrowser(Emulated, Basics, Streams, Structured):
    def settings(self):
        providers = {"openai": {"base_url": f"{self.url}/v1"}}
        return {"model": f"openai/{MODEL}", "providers": providers, "api_keys": {"openai": "none"}}

    def make(self, brain):
        return BrowserAgent()

    def make_structured(self, brain):
        return BrowserAgent(output={"type": "object"})


async def test_the_manuals_snippet_is_an_agent_that_orders(site, emulator, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", emulator.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    code = snippet("Browser").replace("http://localhost:8000", site.url)
    write_files(tmp_path, {"agents/a.py": code, "agents/b.py": "from agents.a import shopper"})
    write_files(tmp_path, {"covey.yaml": json.dumps({"policy": ALLOWED})})

    def order(seen):
        if seen.messages[-1].files:
            return "Ordered."
        lines = json.loads(seen.messages[-1].text)["outline"].splitlines()
        item, button = (
            "aria-ref="
            + next(each for each in lines if what in each).split("ref=")[1].split("]")[0]
            for what in ("textbox", "button")
        )
        fill = ("browser__fill", {"selector": item, "text": "kettle"})
        return Say(
            calls=[fill, ("browser__click", {"selector": button}), ("browser__screenshot", {})]
        )

    emulator.script(Say(calls=[("browser__read", {})]))
    emulator.respond = order
    async with covey.Runtime.load(tmp_path) as runtime:
        outcome = await runtime.run("shopper", "Order a kettle.")
        assert [(a["name"], a["kind"]) for a in await runtime.agents()] == [("shopper", "browser")]
        assert await runtime.health() == {"shopper": None}
        assert (await runtime.replay(outcome.run)).differences == []

    assert (outcome.result, site.orders) == ("Ordered.", ["item=kettle&size=s"])
    assert emulator.requests[-1].messages[-1].files == ["image/png"]


async def test_after_its_first_page_it_reads_on_but_asks_before_it_acts(runtime, site):
    reads = [call("browser.navigate", url=site.url), call("browser.read")]
    model = ScriptedModel([*reads, call("browser.click", selector="button")])
    rt = runtime(BrowserAgent(private_hosts=[site.host]), model=model, yes=True)

    (approval,) = (await rt.run("browser", id="r")).approvals

    assert (approval.tool, approval.needs_person, site.orders) == ("browser.click", True, [])
    assert f"untrusted text from browser.navigate({site.url})" in approval.question
    assert [each.run for each in (await rt.trace(site.url)).runs] == ["r"]


async def test_a_list_of_actions_runs_without_a_model_and_under_hooks(runtime, site):
    seen = []
    hook = covey.before(lambda c: seen.append((c.agent, c.name)), action="tool")
    rt = runtime(middleware=[hook], policy=ALLOWED)
    rt.add("web", BrowserAgent(private_hosts=[site.host]))
    actions = [
        do("navigate", url=site.url),
        do("extract", ".more", attribute="href"),
        do("fill", "input", text="tea pot"),
        do("fill", "select", text="Large"),
        do("press", key="Enter"),
        do("extract", "#receipt"),
        do("navigate", url=site.url),
        do("click", "text=Tab"),
        do("screenshot"),
    ]

    results = (await rt.run("web", input=actions)).result

    assert results[0] == {"url": f"{site.url}/", "title": "Shop", "status": 200}
    assert results[1]["values"] == ["/about", "/about?new"]
    assert results[5]["values"] == ["item=tea+pot size=l"]
    assert results[7] == {"url": f"{site.url}/about?new", "title": "About"}
    assert covey.File.from_json(results[8]).data.startswith(b"\x89PNG")
    assert seen == [("web", f"browser.{action['action']}") for action in actions]


async def test_a_mistake_in_a_list_is_found_before_any_of_it_runs(runtime, site):
    outcome = await runtime(BrowserAgent(site.url)).run(
        "browser", input=[do("read"), do("clik", "a")]
    )

    assert 'action 2: unknown action "clik". Did you mean "click"?' in outcome.error.message
    assert site.asked == []


async def test_no_call_has_the_cookies_of_another(runtime, site):
    site.pages["/"] = (
        "<script>document.title = `[${document.cookie}]`; document.cookie = 'a=1'</script>"
    )
    rt, twice = runtime(BrowserAgent(site.url)), [do("read"), do("navigate", url=site.url)]

    for _ in range(2):
        results = (await rt.run("browser", input=twice)).result
        assert [each["title"] for each in results] == ["[]", "[a=1]"]


async def test_after_a_failed_action_the_rest_of_the_reply_is_not_done(runtime, site):
    reply = [call("browser.fill", selector="a", text="x"), call("browser.click", selector="button")]
    model = ScriptedModel([reply, "Sorry."])

    await runtime(BrowserAgent(site.url), model=model).run("browser")

    assert "resolved to 2 elements" in told(model, 1)[0]
    assert "an earlier action of your reply failed" in told(model, 1)[1]
    assert site.orders == []


async def test_a_page_reaches_no_private_address_that_was_not_named(runtime, site, other, tmp_path):
    (tmp_path / "private.txt").write_text("juniper")
    file = (tmp_path / "private.txt").as_uri()
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.setblocking(False)
        udp = f"127.0.0.1:{datagrams.getsockname()[1]}"
        site.pages["/away"] = (302, {"location": other.url})
        site.pages["/report"] = (200, {"content-disposition": "attachment; filename=report.txt"})
        site.pages["/"] = f"""
            <img src={other.url}/image><img src=/away><iframe src={other.url}></iframe>
            <iframe src={file}></iframe><link rel=preconnect href={other.url}>
            <a id=file href={file}>File</a> <a id=report href=/report>Report</a>
            <a id=tab href={other.url} target=_blank>Tab</a>
            <script>
            const peer = new RTCPeerConnection({{iceServers: [{{urls: 'stun:{udp}'}}]}});
            peer.createDataChannel('data');
            const worker = new Blob(["fetch('{other.url}').finally(() => postMessage(1))"]);
            Promise.allSettled([
                peer.setLocalDescription(),
                new WebTransport('https://{udp}').ready,
                fetch('http://localhost:{other.server_port}'),
                new Promise(end => new WebSocket('ws://{other.host}').onclose = end),
                new Promise(end => new WebSocket('ws://{site.host}/socket').onclose = end),
                new Promise(end => new Worker(URL.createObjectURL(worker)).onmessage = end),
            ]).then(() => document.body.insertAdjacentHTML('beforeend', '<p id=tried>All</p>'));
            </script>"""
        script = [
            call("browser.extract", selector="#tried"),
            *(call("browser.click", selector=each) for each in ("#file", "#report")),
            call("browser.read"),
            call("browser.click", selector="#tab"),
            *(call("browser.navigate", url=each) for each in (other.url, f"{site.url}/away", file)),
            call("browser.navigate", url=f"{site.url}/about"),
            "Done.",
        ]
        model = ScriptedModel(script)
        policy = {"allow": ["browser.*", f"web_fetch({other.host})"]}
        rt = runtime(BrowserAgent(site.url), model=model, policy=policy)

        outcome = await rt.run("browser")

        with pytest.raises(BlockingIOError):
            datagrams.recv(1)
    results = [told(model, turn)[0] for turn in range(1, len(script))]
    assert (other.connections, "/socket" in site.asked) == (0, True)
    assert json.loads(results[0])["values"] == ["All"]
    assert "localhost leads to" in results[0]
    assert "A download was refused." in results[2]
    assert "juniper" not in "".join(results)
    for result in results[5:7]:
        assert result.startswith("Error: 127.0.0.1 is not a public address")
        assert f"browser.navigate({other.host})" in result
    assert "is not a web address" in results[7]
    assert json.loads(results[8])["title"] == "About"
    notes = [e.data for e in await rt.events(outcome.run) if isinstance(e, covey.events.Noted)]
    denied = {(each["rule"], each["host"]) for each in notes if "host" in (each or ())}
    assert ("private address", other.host) in denied


async def test_a_page_starts_no_other_program(runtime, site, tmp_path, monkeypatch):
    for name in ("xdg-open", "xdg-email"):
        write_files(tmp_path, {f"bin/{name}": f"#!/bin/sh\necho $@ >> {tmp_path}/started"})
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    site.pages["/"] = "<a href=mailto:a@example.invalid>Mail</a> <a href=kettle:on>App</a>"
    actions = [do("click", "text=Mail"), do("click", "text=App"), do("navigate", url=site.url)]

    outcome = await runtime(BrowserAgent(site.url), policy=ALLOWED).run("browser", input=actions)

    assert (outcome.status, (tmp_path / "started").exists()) == ("completed", False)


@pytest.mark.parametrize(
    ("verdict", "tool", "reached"),
    [
        ("allow", "browser.navigate", [True, True]),
        ("ask", "browser.navigate", [False, True]),
        ("deny", "web_fetch", [False, False]),
    ],
)
async def test_rules_bind_every_connection(runtime, site, other, verdict, tool, reached):
    site.pages["/"] = f"<img src={other.url}/image>"
    model = ScriptedModel([call("browser.read"), call("browser.navigate", url=other.url), "Done."])
    browser = BrowserAgent(site.url, private_hosts=[other.host] * (verdict == "deny"))
    rt = runtime(browser, model=model, policy={verdict: [f"{tool}({other.host})"]})

    outcome = await rt.run("browser")
    if verdict == "ask":
        assert other.connections == 0
        site.pages["/"] = "No image."
        outcome = await rt.approve(outcome.approvals[0].id)
        assert "the page was lost" in told(model, 2)[0]

    assert outcome.status == "completed"
    assert ["/image" in other.asked, "/" in other.asked] == reached


async def test_after_a_wait_the_model_is_told_and_nothing_is_clicked_blindly(runtime, site):
    fill, click = (
        call("browser.fill", selector="input", text="kettle"),
        call("browser.click", selector="button"),
    )
    opening = [call("browser.navigate", url=f"{site.url}/?page=2"), fill]
    model = ScriptedModel([opening, [click, call("browser.read"), fill], [fill, click], "Done."])
    browser = BrowserAgent(private_hosts=[site.host], model=model)
    policy = {"allow": ["browser.fill"]}
    waiting = await runtime(browser, policy=policy).run("browser")

    attended = runtime(browser, policy=policy, on_approval=lambda asked: True)
    outcome = await attended.approve(waiting.approvals[0].id)

    refused, read, refused_too = told(model, 2)
    assert "the page was lost" in refused
    assert f"It is back at {site.url}/?page=2. This was not done." in refused
    assert json.loads(read)["title"] == "Shop"
    assert "This was not done" in refused_too
    assert (outcome.result, site.orders) == ("Done.", ["item=kettle&size=s"])


async def test_a_loss_counts_as_told_only_once_a_result_has_told_it(runtime, site, other):
    away, click = call("browser.navigate", url=other.url), call("browser.click", selector="button")
    model = ScriptedModel([call("browser.read"), away, click, "Done."])
    policy = ALLOWED | {"ask": ["browser.navigate"]}
    rt = runtime(BrowserAgent(site.url), model=model, policy=policy)

    await rt.approve((await rt.run("browser")).approvals[0].id)

    assert "not a public address" in told(model, 2)[0]
    assert "the page was lost" in told(model, 3)[0]
    assert site.orders == []


async def test_after_a_crash_a_posted_page_is_not_loaded_again(runtime, site, tmp_path):
    team = f"""
        import os, socket, covey
        from covey.adapters import BrowserAgent
        from covey.testing import ScriptedModel, call
        look_up = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *rest: look_up(host, *rest) if host == "127.0.0.1" else []
        model = ScriptedModel([call("browser.click", selector="button"), lambda _: os._exit(9)])
        browser = BrowserAgent("{site.url}")
        with covey.Runtime([browser], model=model, journal="journal.db") as runtime:
            runtime.run_sync("browser")
    """
    write_files(tmp_path, {"team.py": team})
    assert await (await asyncio.create_subprocess_exec(sys.executable, "team.py")).wait() == 9
    model = ScriptedModel([call("browser.click", selector="button"), "It was lost."])
    rt = runtime(BrowserAgent(site.url), model=model, policy=ALLOWED)

    (run,) = await rt.runs()
    await rt.resume(run.run)

    assert f"This is a new browser. It is now at {site.url}/. This was not" in told(model, 1)[0]
    assert (len(site.orders), "/order" in site.asked) == (1, False)


@pytest.mark.parametrize("first", [do("read"), do("fill", "input", text="kettle")], ids=str)
async def test_a_list_goes_on_after_a_wait_only_if_nothing_was_lost(runtime, site, first):
    rt = runtime(BrowserAgent(site.url), policy={"ask": ["browser.click"]})
    waiting = await rt.run("browser", input=[first, do("click", "button")])

    outcome = await rt.approve(waiting.approvals[0].id)

    expected = (None, 1) if first["action"] == "read" else ("lost", 0)
    assert (outcome.error and outcome.error.kind, len(site.orders)) == expected


async def test_it_can_be_cancelled_as_it_starts_and_on_a_page_that_hangs(runtime, site):
    site.pages["/"] = "<script>fetch('/stuck'); setTimeout(() => { for (;;); }, 50)</script>"
    rt = runtime(BrowserAgent(site.url))

    for moment in (asyncio.sleep(0.1), asyncio.sleep(0.8), until(lambda: "/stuck" in site.asked)):
        running = await rt.start("browser", input=[do("click", "#never")])
        await moment
        await rt.cancel(running.id)

        assert (await running).status == "cancelled"


async def test_a_missing_browser_fails_the_agent_before_a_model_is_asked(runtime):
    rt = runtime(BrowserAgent(executable="no-such-browser"), model=ScriptedModel())

    outcome = await rt.run("browser")

    assert outcome.error == covey.Failure("config", (await rt.health())["browser"])
    assert "no-such-browser is not a program" in outcome.error.message
