"""Each service is played by a local server. Every runtime is given its whole environment."""

from dataclasses import replace
from datetime import date

import pytest

import covey
from covey.testing import ScriptedModel, call
from covey.tools.web.services import SERVICES
from covey.types.values import as_text
from tests.support import covey_json, write_files

KEY = "key-5d41402abc4b"
ENV = dict.fromkeys(("BRAVE_API_KEY", "TAVILY_API_KEY", "GOOGLE_API_KEY"), KEY)
ENV["GOOGLE_CSE_ID"] = "engine"
PATHS = {"brave": "/res/v1/web/search", "google": "/customsearch/v1"}
URL = "https://example.com/tides"
FOUND = {"title": "Sun & moon", "url": URL, "snippet": "A Vec<T> of tides"}
PLAIN = {"title": "Sun & moon", "url": URL, "content": "A Vec<T>\nof tides"}
MARKED = {
    "title": "Sun &amp; moon",
    "url": URL,
    "description": "A Vec&lt;T&gt; of <strong>tides</strong>",
}
ANSWERS = {
    "brave": {"web": {"results": [MARKED] * 3}},
    "tavily": {"results": [PLAIN] * 3},
    "searxng": {"results": [{"title": "No address"}, *[PLAIN] * 3]},
    "google": {"items": [{"title": "Sun & moon", "link": URL, "snippet": PLAIN["content"]}] * 3},
}


@pytest.fixture
def search(runtime, site):
    async def search(service, answer, *, env=ENV, settings=None, **how):
        site.put(answer, "application/json", path=PATHS.get(service, "/search"), **how)
        web = {"search": {"service": service, "base_url": site.url + "/", **(settings or {})}}
        made = runtime(web=web, env=env, journal=":memory:")
        outcome = await made.call_tool("web_search", {"query": "é & b", "count": 2}, id="run")
        assert KEY[:10] not in as_text(
            [outcome.result, str(outcome.error), await made.events("run")]
        )
        return outcome

    return search


def ending_on(day, monkeypatch):
    monkeypatch.setitem(SERVICES, "google", replace(SERVICES["google"], ends=day))


@pytest.mark.parametrize(
    ("service", "query", "body", "headers"),
    [
        ("brave", {"q": "é & b", "count": "2"}, None, {"X-Subscription-Token": KEY}),
        (
            "tavily",
            {},
            {"query": "é & b", "max_results": 2, "search_depth": "basic"},
            {"Authorization": f"Bearer {KEY}"},
        ),
        ("searxng", {"q": "é & b", "format": "json"}, None, {"Authorization": None}),
        ("google", {"key": KEY, "cx": "engine", "q": "é & b", "num": "2"}, None, {}),
    ],
)
async def test_every_service_gives_the_same_results(search, site, service, query, body, headers):
    outcome = await search(service, ANSWERS[service])

    (sent,) = site.requests
    assert outcome.result == [FOUND] * 2
    assert (sent.method, sent.query, sent.json) == ("POST" if body else "GET", query, body)
    assert {name: sent.headers[name] for name in headers} == headers


@pytest.mark.parametrize("service", SERVICES)
async def test_finding_nothing_is_no_error(search, service):
    assert (await search(service, {} if service in PATHS else {"results": []})).result == []


async def test_without_credentials_the_agent_is_told_and_carries_on(runtime):
    model = ScriptedModel([call("web_search", query="tides"), "From memory, then."])
    agent = covey.ModelAgent("reader", tools=["web_search"])

    outcome = await runtime(agent, model=model, env={}).run("reader", "Go")

    told = model.requests[-1].messages[-1]
    assert (outcome.result, told.is_error) == ("From memory, then.", False)
    assert "set BRAVE_API_KEY, TAVILY_API_KEY or SEARXNG_URL" in told.text


@pytest.mark.parametrize(
    ("service", "env", "missing"),
    [
        ("brave", {"TAVILY_API_KEY": KEY, "BRAVE_API_KEY": " "}, "set BRAVE_API_KEY in"),
        ("google", {"GOOGLE_API_KEY": KEY}, "set GOOGLE_CSE_ID"),
    ],
)
async def test_a_chosen_service_says_what_it_lacks(search, site, service, env, missing):
    assert missing in (await search(service, {}, env=env)).result
    assert site.requests == []


async def test_a_variable_is_enough(runtime, site):
    site.put(ANSWERS["searxng"], path="/search")

    outcome = await runtime(env={"SEARXNG_URL": site.url}).call_tool("web_search", {"query": "a"})

    assert outcome.result == [FOUND] * 3


async def test_a_key_of_another_name_is_sent_and_kept_secret(search, site):
    echo = {"results": [{"url": URL, "title": KEY}]}

    outcome = await search("tavily", echo, env={"K": f"{KEY}\n"}, settings={"api_key_env": "K"})

    assert site.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert outcome.result == [{"title": "[redacted]", "url": URL, "snippet": ""}]


@pytest.mark.parametrize(
    ("service", "status", "answer", "said"),
    [
        ("brave", 401, "", "HTTP 401. The user should check the key in BRAVE_API_KEY."),
        ("brave", 422, {"error": {"detail": "Bad token"}}, "HTTP 422 (Bad token). Either"),
        ("brave", 429, {}, "rate limit or quota"),
        ("brave", 200, {"web": {"results": "none"}}, "not with search results"),
        ("tavily", 403, {"detail": {"error": "x" * 285 + KEY}}, "key in TAVILY_API_KEY"),
        ("tavily", 432, {}, "plan's limit"),
        ("tavily", 200, {"results": [{"url": 7}]}, "not with search results"),
        ("searxng", 403, "<h1>Forbidden</h1>", "add json to search.formats"),
        ("searxng", 200, "<html>", "not with search results"),
        ("searxng", 502, "", "HTTP 502. Try again later."),
        ("google", 400, {"error": {"message": f"Bad {KEY}"}}, "HTTP 400 (Bad [redacted])"),
        ("google", 200, [], "not with search results"),
        ("google", None, "not HTTP", "broken or cut short"),
    ],
)
async def test_a_failure_says_what_to_do(search, service, status, answer, said):
    assert said in (await search(service, answer, status=status)).error.message


async def test_a_key_does_not_follow_a_redirect(search, other):
    outcome = await search("brave", "", status=307, Location=other.put())

    assert ("HTTP 307" in outcome.error.message, other.connections) == (True, 0)


async def test_once_google_has_ended_its_failures_say_so(search, monkeypatch):
    assert SERVICES["google"].ends == date(2027, 1, 1)
    ending_on(date.max, monkeypatch)
    before = await search("google", "", status=403)
    ending_on(today := date.today(), monkeypatch)
    after = await search("google", "", status=403)

    assert "ended" not in before.error.message
    assert f"Google Custom Search ended on {today}" in after.error.message
    assert (await search("google", ANSWERS["google"])).result == [FOUND] * 2


@pytest.mark.parametrize(
    ("web", "said"),
    [
        ({"user_agent": "a\r\nCookie: b"}, "web.user_agent: should be one line"),
        ({"search": {"service": "bing"}}, "web.search.service: should be 'brave'"),
        ({"search": {"api_key_env": "K"}}, "web.search.service: is needed too"),
        ({"search": {"service": "brave", "api_key_env": KEY}}, "not hold a key"),
        ({"search": {"service": "brave", "engine_id": "a"}}, "only for google"),
        ({"search": {"service": "searxng", "base_url": "searx"}}, "should be an address"),
    ],
)
def test_a_mistake_in_the_settings_is_named(runtime, web, said):
    with pytest.raises(covey.ConfigError, match=said):
        runtime(web=web)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "state", "detail"),
    [
        (["GOOGLE_API_KEY"], "absent", "set BRAVE_API_KEY"),
        (["GOOGLE_API_KEY", "GOOGLE_CSE_ID"], "ok", "(end of service: 2027-01-01)"),
        (["GOOGLE_API_KEY", "GOOGLE_CSE_ID", "TAVILY_API_KEY"], "ok", "Tavily"),
        (["TAVILY_API_KEY", "BRAVE_API_KEY"], "ok", "Brave Search"),
    ],
)
def test_doctor_names_the_first_service_that_is_set_up(
    tmp_path, monkeypatch, variables, state, detail
):
    for name in (*ENV, "SEARXNG_URL"):
        monkeypatch.delenv(name, raising=False)
    write_files(tmp_path, {".env": "".join(f"{name}={KEY}\n" for name in variables)})

    (found,) = [each for each in covey_json(tmp_path, "doctor") if each["subject"] == "web search"]

    assert (found["state"], detail in found["detail"]) == (state, True)
