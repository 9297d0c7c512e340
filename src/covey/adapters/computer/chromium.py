"""A fresh Chromium for each call, which reaches only the sites that the policy allows."""

import asyncio
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self, Unpack
from urllib.parse import urldefrag

from pydantic import Field, model_validator

from covey.adapters.computer.session import Session, wait_despite_cancel
from covey.adapters.computer.ui_agent import UiAgent, UiAgentOptions
from covey.execution.context import Context
from covey.execution.step_state import StepState
from covey.execution.threads import invoke
from covey.execution.tool import Tool
from covey.guard.bounds import Bounds, bounds_of
from covey.guard.decisions import Refusal, note
from covey.guard.hosts import Site, host_and_port
from covey.guard.network import NetworkFilter
from covey.guard.proxy import Proxy
from covey.guard.rules import NAVIGATE
from covey.tools.function import function_tool
from covey.types.errors import ConfigError, NothingDone, ToolError
from covey.types.schema import Options
from covey.types.secrets import MARK
from covey.types.values import Json, clip

ACTION_SECONDS = 10
LOAD_SECONDS = 30
# How long a page's event handlers get to react to an action.
REACTION_SECONDS = 0.1
MAX_NOTICES = 5
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_FLAGS = (
    # Pages use the proxy, which resolves their hosts. Chromium's own traffic resolves nothing.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # UDP would bypass the proxy. Chromium and its headless shell spell the WebRTC flag differently.
    "--disable-quic",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
)
# Chromium describes each form to this host, as if the page did. The flag against that would
# replace Playwright's own list of disabled features.
_AUTOFILL = "content-autofill.googleapis.com"

Pixels = Annotated[int, Field(ge=100, le=2000)]


class ChromiumSettings(Options):
    url: str | None = None
    private_hosts: tuple[str, ...] = ()
    size: tuple[Pixels, Pixels] = (1280, 800)
    executable: Path | None = None
    sandbox: bool = True

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        try:
            if self.url is not None:
                Site.of(self.url)
        except ToolError as error:
            raise ValueError(f"url: {error}") from None
        for pattern in self.private_hosts:
            with contextlib.suppress(ValueError):
                if "*" not in host_and_port(pattern)[0]:
                    continue
            raise ValueError(f'private_hosts: "{pattern}" should be a host, such as wiki.lan:8080')
        return self

    def names_site(self, site: Site) -> bool:
        is_start = self.url is not None and Site.of(self.url) == site
        return is_start or any(map(site.is_named_by, self.private_hosts))

    def find_program(self, playwright: Any) -> str:
        """The path of `executable`, or else of a Chromium on PATH, or else of Playwright's own."""
        if self.executable is not None:
            if found := shutil.which(self.executable):
                return found
            raise ConfigError(f"{self.executable} is not a program. Correct executable=.")
        on_path = filter(None, map(shutil.which, _PROGRAMS))
        program = next(on_path, None) or str(playwright.chromium.executable_path)
        if not Path(program).exists():
            raise ConfigError(
                "there is no Chromium on PATH. Install it, or run `playwright install chromium`, "
                "or give its path as executable=."
            )
        return program


class ChromiumOptions(UiAgentOptions, total=False):
    private_hosts: Sequence[str]
    size: tuple[int, int]
    executable: str | os.PathLike[str] | None
    sandbox: bool


class ChromiumAgent(UiAgent):
    def __init__(self, url: str | None = None, **options: Unpack[ChromiumOptions]) -> None:
        rest: dict[str, Any] = {"url": url, **options}
        own = {key: rest.pop(key) for key in ChromiumSettings.model_fields if key in rest}
        super().__init__(**rest)
        self._chromium = ChromiumSettings.of(own, type(self).__name__)

    async def check(self) -> None:
        async with _playwright() as playwright:
            self._chromium.find_program(playwright)


@contextlib.asynccontextmanager
async def _env_without_url_handlers() -> AsyncIterator[dict[str, str]]:
    """An environment with no-op `xdg-*` programs. Some Chromiums open `mailto:` links unasked."""
    with tempfile.TemporaryDirectory() as folder:
        if no_op := shutil.which("true"):
            for name in ("xdg-open", "xdg-email"):
                with contextlib.suppress(OSError):  # Windows, which has no use for them.
                    Path(folder, name).symlink_to(no_op)  # noqa: ASYNC240
        yield os.environ | {"PATH": os.pathsep.join([folder, os.environ.get("PATH", "")])}


async def _import_playwright() -> Any:
    try:
        return await invoke(partial(import_module, "playwright.async_api"))
    except ImportError:
        raise ConfigError(
            "a browser needs Playwright. Run `pip install playwright` where covey is installed."
        ) from None


@contextlib.asynccontextmanager
async def _playwright() -> AsyncIterator[Any]:
    starting = asyncio.ensure_future((await _import_playwright()).async_playwright().start())
    try:
        await wait_despite_cancel(starting)  # Cancelling would leave its driver running.
        yield starting.result()
    finally:
        if not starting.exception():
            await starting.result().stop()


class BrowserSession(Session):
    """One call's Chromium. `page` is the newest tab."""

    def __init__(self, settings: ChromiumSettings) -> None:
        super().__init__(self._launched)
        self._settings = settings
        self._approved_sites = {Site.of(settings.url)} if settings.url else set()
        """Sites that the author or a `navigate` call chose. No rule asks about them again."""
        self._refusals: dict[Site, Refusal] = {}
        self._loading: set[Any] = set()
        self._failed_at = ""
        self._bounds: Bounds | None = None
        self._is_safe_to_reload: dict[str, bool] = {}

    async def start(self) -> None:
        self._error = (await _import_playwright()).Error
        self._context = await self._holder.enter()

    async def open(self, ctx: Context, earlier: Sequence[StepState], last_url: str | None) -> bool:
        self._bounds = bounds_of(ctx)
        self._approved_sites |= {
            Site.of(step.exact_input["url"])
            for step in earlier
            if step.name == NAVIGATE and step.status == "completed" and step.effects
        }
        if last_url and MARK not in last_url:
            with contextlib.suppress(ToolError, Refusal):
                await self.perform(partial(self._goto, last_url))
                return self.safe_address() == last_url
        if self._settings.url:
            await self.perform(partial(self._goto, self._settings.url))
        return False

    @contextlib.asynccontextmanager
    async def _launched(self) -> AsyncIterator[Any]:
        proxy, (width, height) = Proxy(self._filter_for, self._on_refusal), self._settings.size
        async with (
            proxy.serving() as address,
            _playwright() as playwright,
            _env_without_url_handlers() as env,
            await self._launch(playwright, env) as browser,
        ):
            context = await browser.new_context(
                # By default, Chromium bypasses a proxy for loopback and link-local addresses.
                proxy={"server": address, "bypass": "<-loopback>"},
                viewport={"width": width, "height": height},
                accept_downloads=False,
                service_workers="block",
            )
            self._watch(context)
            yield context

    async def _launch(self, playwright: Any, env: dict[str, str]) -> Any:
        program = self._settings.find_program(playwright)
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        try:
            return await playwright.chromium.launch(
                executable_path=program,
                args=_FLAGS,
                env=env,
                chromium_sandbox=self._settings.sandbox and not is_root,  # Root cannot have one.
                handle_sigint=False,  # Ctrl-C is covey's to deal with.
            )
        except self._error as error:
            raise ConfigError(
                f"{program} did not start: {clip(error.message, 400)} If this system cannot give "
                "it a sandbox, and you trust the pages, set sandbox=False."
            ) from None

    def _watch(self, context: Any) -> None:
        def on_request(request: Any) -> None:
            if request.is_navigation_request():
                self._loading.add(request)

        def on_response(response: Any) -> None:
            if response.request.is_navigation_request():
                self._is_safe_to_reload[response.url] = response.request.method == "GET"

        def on_failure(request: Any) -> None:
            if request.is_navigation_request():
                self._failed_at = request.url
            self._loading.discard(request)

        async def on_dialog(dialog: Any) -> None:
            leaves = dialog.type == "beforeunload"
            if not leaves:
                self._add_notice(f"A dialog was dismissed: {clip(dialog.message, 200)}")
            with contextlib.suppress(self._error):
                await (dialog.accept if leaves else dialog.dismiss)()

        def on_page(page: Any) -> None:
            page.on("download", lambda _: self._add_notice("A download was refused."))
            page.on("filechooser", lambda _: self._add_notice("Files cannot be uploaded."))

        context.set_default_timeout(ACTION_SECONDS * 1000)
        context.on("request", on_request)
        context.on("response", on_response)
        context.on("requestfinished", lambda request: self._loading.discard(request))
        context.on("requestfailed", on_failure)
        context.on("dialog", on_dialog)
        context.on("page", on_page)

    def _filter_for(self, site: Site) -> NetworkFilter:
        if self._bounds is None or site.host == _AUTOFILL:
            raise ToolError("no page asked for this")
        approved = [each for each in self._approved_sites if each.host == site.host]
        for rule in self._bounds.workspace.rules:
            applies = rule.restricts and rule.covers(NAVIGATE) and rule.matches_site(site)
            if applies and not (rule.verdict == "ask" and any(map(rule.matches_site, approved))):
                advice = " Navigate there first." if rule.verdict == "ask" else ""
                raise Refusal(f"{site.host} is restricted by the {rule}.{advice}", rule.text)
        named = self._settings.names_site(site) or self._bounds.names(site, NAVIGATE)
        return NetworkFilter(site, named=named, tool=NAVIGATE)

    def _on_refusal(self, site: Site, refusal: Refusal) -> None:
        # A page can make endless requests, so limit how many refusals reach the journal.
        if len(self._refusals) < MAX_NOTICES or self._is_loading(site):
            self._refusals[site] = refusal

    def _is_loading(self, site: Site) -> bool:
        return any(_site_of(request.url) == site for request in self._loading)

    def _add_notice(self, notice: str) -> None:
        if len(self.notices) < MAX_NOTICES and notice not in self.notices:
            self.notices.append(notice)

    def loss_notice(self, *, restored: bool) -> str:
        now = "No page is open."
        if self._context.pages:
            now = f"It is {'back' if restored else 'now'} at {clip(self.page.url, 300)}."
        return (
            "The run was interrupted and the page was lost, with all that was typed, logins and "
            f"cookies. This is a new browser. {now}"
        )

    def safe_address(self) -> str | None:
        url: str = self.page.url if self._context.pages else ""
        return url if self._is_safe_to_reload.get(urldefrag(url).url) else None

    @property
    def page(self) -> Any:
        if not self._context.pages:
            raise ToolError(" ".join([*self.take_notices(), "No page is open. Navigate first."]))
        return self._context.pages[-1]

    async def perform(self, action: Callable[[], Awaitable[object]]) -> object:
        try:
            return await action()
        except self._error as error:
            problem = " ".join([_short_message(error.message), *self.take_notices()])
            # Playwright's timeouts are mostly waits for an element, and its log says if it acted.
            if "action done" in error.message:
                raise ToolError(problem) from None
            raise NothingDone(problem, kind=ToolError.kind) from None
        finally:
            if not self._frame.run.ending:
                self._report_refusals()

    def take_notices(self) -> list[str]:
        self._report_refusals()
        return super().take_notices()

    def _report_refusals(self) -> None:
        refusals, self._refusals = self._refusals, {}
        for site, refusal in list(refusals.items())[:MAX_NOTICES]:
            note(self._frame, "deny", refusal.rule, host=f"{site.host}:{site.port}")
            self._add_notice(f"A request of the page was refused: {refusal}")

    async def settle(self) -> None:
        """Wait for what an action has begun to load. A slow page is shown as far as it has got."""
        await asyncio.sleep(REACTION_SECONDS)
        with contextlib.suppress(TimeoutError, self._error):
            async with asyncio.timeout(ACTION_SECONDS):
                while self._loading:  # noqa: ASYNC110 - one load often sets off the next
                    await asyncio.sleep(REACTION_SECONDS)
                if self._context.pages:
                    await self.page.wait_for_load_state()
        self._loading.clear()

    async def describe_page(self, **facts: Json) -> Json:
        """The page's URL and title, with `facts` and any pending notices."""
        result = {"url": self.page.url, "title": await self.page.title(), **facts}
        return result | {"notices": notices} if (notices := self.take_notices()) else result

    async def _goto(self, url: str) -> int | None:
        """Load `url` and return the HTTP status."""
        if not self._context.pages:
            await self._context.new_page()
        self._failed_at = ""
        try:
            response = await self.page.goto(
                url, wait_until="domcontentloaded", timeout=LOAD_SECONDS * 1000
            )
        except self._error:
            await self.settle()  # Or the error's own page would cut the next navigation short.
            if (site := _site_of(self._failed_at)) and site in self._refusals:
                raise self._refusals.pop(site) from None
            raise
        await self.settle()
        return response.status if response else None

    def navigate_tool(self) -> Tool:
        async def navigate(url: str) -> Json:
            """Go to a web page.

            Args:
                url: The whole address, starting with https:// or http://.
            """
            self._approved_sites.add(Site.of(url))
            return await self.describe_page(status=await self._goto(url.strip()))

        return function_tool(
            navigate, name=NAVIGATE, subject="url", idempotent=True, untrusted=True
        )


def _site_of(url: str) -> Site | None:
    try:
        return Site.of(url)
    except ToolError:
        return None


def _short_message(message: str) -> str:
    """Playwright's message, without the name of its method and the repeats in its log."""
    message = re.sub(r"^\w+\.\w+: (Error: )?", "", message)
    message = message.replace("net::ERR_SOCKS_CONNECTION_FAILED at", "cannot reach")
    return clip(" ".join(dict.fromkeys(map(str.strip, message.splitlines()))), 800)
