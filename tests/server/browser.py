"""A real Chromium, for the tests of the page. It needs the environment `browser`."""

import contextlib
import shutil

from playwright.async_api import async_playwright, expect

FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@contextlib.asynccontextmanager
async def browsing(**options):
    """A tab, and the errors that it has logged. A breach of the security policy is one."""
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        path = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        page, errors = await (await browser.new_context(**options)).new_page(), []
        page.set_default_timeout(60_000)
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page, errors
        await browser.close()


@contextlib.asynccontextmanager
async def visiting(served, path, token=None, **options):
    """A tab that has signed in. No script of the page may fail."""
    async with browsing(**options) as (page, errors):
        await page.goto(f"{served.url}/?token={token or served.token}")
        await page.goto(served.url + path)
        yield page
        assert [each for each in errors if "Failed to load resource" not in each] == []


async def say(page, text):
    """Send a message in a conversation."""
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Control+Enter")


async def lose_next_reply(page, pattern, status=None, wait=100):
    """The server acts on the next such request. The page gets no answer, or a proxy's error."""

    async def lose(route):
        await route.fetch(url=f"{route.request.url}?wait={wait}")
        await (route.fulfill(status=status, body="Bad gateway") if status else route.abort())

    await page.route(pattern, lose, times=1)
