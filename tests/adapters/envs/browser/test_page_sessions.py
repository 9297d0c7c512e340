"""Signing in and out, and what the cookie is worth to another server of the same host."""

import httpx2
import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from tests.server.browser import browsing, visiting
from tests.server.support import API, all_routes, echo, serving

pytestmark = pytest.mark.framework

# What a browser sends with a request of the page's own, and any program can.
LIKE_THE_PAGE = {"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Mode": "cors"}


async def test_the_cookie_that_another_port_gets_opens_nothing(serve, site):
    served = await serve()
    await served.run("clerk", "Private words", id="x")
    async with visiting(served, "/runs/x") as page:
        await expect(page.get_by_text("Private words").first).to_be_visible()
        await page.goto(site.url)
        assert await page.evaluate("localStorage.length") == 0
    cookie = site.headers[0]["cookie"]
    value = cookie.partition("=")[2]
    assert value
    assert served.token not in str(site.headers[0])

    own = LIKE_THE_PAGE | {"Cookie": cookie, "Origin": served.url, "Referer": served.url}
    extras = [
        {},
        {"Accept": "text/html"},
        {"Covey-Session-Key": ""},
        {"Covey-Session-Key": value, "Accept": "text/html"},
        {"Authorization": f"Bearer {value}"},
    ]
    async with httpx2.AsyncClient(base_url=served.url, trust_env=False) as replay:
        loader = (await replay.get("/", headers=own | extras[1])).text
        for method, path in all_routes():
            # These take no session. A webhook's sender signs its body instead.
            is_public = path.startswith(("/healthz", "/static", "/hooks/"))
            for extra in () if is_public else extras:
                response = await replay.request(method, path, headers=own | extra)
                assert response.status_code == 401 or response.text == loader, (path, extra)
    assert not any(each in loader for each in ("owner", "clerk", "key="))
    assert (await served.get("/runs/x"))["status"] == "waiting"


async def test_signing_out_ends_the_session_on_the_server_and_in_every_tab(serve):
    served = await serve()
    async with visiting(served, "/") as page, httpx2.AsyncClient(trust_env=False) as copy:
        async with page.expect_request("**/changes") as listening:
            await page.reload()
        sent = await (await listening.value).all_headers()
        copy.headers = {name: sent[name] for name in ("cookie", "covey-session-key")}
        other = await page.context.new_page()
        await other.goto(f"{served.url}/approvals")

        async with copy.stream("GET", f"{served.url}{API}/changes", timeout=60) as stream:
            assert stream.status_code == 200
            await page.get_by_role("button", name="Sign out").click()
            await stream.aread()

        for tab in (page, other):
            await expect(tab.get_by_text("covey needs a token")).to_be_visible()
        assert await page.context.cookies() == []
        assert (await copy.get(f"{served.url}{API}/runs")).status_code == 401
        await page.get_by_label("Token").fill(served.token)
        await page.get_by_label("Token").press("Enter")
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        assert (await copy.get(f"{served.url}{API}/runs")).status_code == 401


async def test_links_work_when_mounted_also_to_json_and_a_lost_key_asks_for_the_token(runtime):
    def mounted(server):
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/covey", server)
        return app

    async with serving(runtime(echo), mounted) as served, browsing() as (page, _):
        served.client.base_url = root = f"{served.url}/covey"
        await served.run("echo", "<b>Hi</b>", id="r")
        await page.goto(f"{root}/?token={served.token}")
        await page.get_by_role("link", name="echo").click()
        await page.get_by_role("link", name="JSON").click()
        await expect(page.locator("pre")).to_contain_text('"result":"<b>Hi</b>"')
        await page.go_back()
        await expect(page).to_have_title(
            "echo (completed) · " + (await served.get("/project"))["name"] + " · covey"
        )

        await page.goto(f"{root}/runs/none")
        await expect(page.get_by_text('unknown run "none"')).to_be_visible()
        await page.evaluate("localStorage.clear()")
        await page.goto(f"{root}/runs/r")
        await page.get_by_label("Token").fill(served.token)
        await page.get_by_label("Token").press("Enter")
        await expect(page.locator("h1")).to_have_text("echo")
