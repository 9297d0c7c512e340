"""`web_search`. Models read the tool's docstring."""

import json
from collections.abc import Mapping
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from covey.execution.threads import invoke
from covey.execution.tool import Tool
from covey.tools.function import function_tool
from covey.tools.web.client import advice_to_wait, read_body, request
from covey.tools.web.readable import plain
from covey.tools.web.services import Account, Service
from covey.tools.web.settings import WebSettings
from covey.types.errors import ToolError
from covey.types.secrets import MARK
from covey.types.values import Json, clip

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_MAX_TITLE_LENGTH = 300
_MAX_SNIPPET_LENGTH = 1000
_OUT_OF_CREDIT = (402, 432, 433)


def search_tool(settings: WebSettings, env: Mapping[str, str]) -> Tool:
    async def web_search(
        query: Annotated[str, Field(pattern=r"\S")], count: Annotated[int, Field(ge=1, le=10)] = 5
    ) -> Json:
        """Search the web, and get each result's title, URL and snippet.

        Args:
            query: What you would type into a search engine.
            count: The most results to get.
        """
        account = settings.search.account(env)
        if isinstance(account, str):
            return (
                "Web search is not set up, so nothing was searched. Carry on without it, and say "
                f"so in your answer. To turn it on, the user can {account}."
            )
        user_agent = settings.user_agent_header(env)
        try:
            return await _search(account, query, count, user_agent)
        except ToolError as error:
            service = account.service
            if service.ends is None or date.today() < service.ends:
                raise
            raise ToolError(
                f"{service.title} ended on {service.ends}. The user should choose brave, tavily "
                f"or searxng as web.search.service. The failure: {error}"
            ) from None

    return function_tool(web_search, read_only=True, untrusted=True)


async def _search(account: Account, query: str, count: int, user_agent: str) -> Json:
    service = account.service
    search_request = service.request(account, query, count)
    async with request(
        account.base_url + search_request.path,
        peer=service.title,
        user_agent=user_agent,
        headers={"Accept": "application/json", **search_request.headers},
        params=search_request.params,
        body=search_request.body,
    ) as response:
        body = await read_body(response, service.title)
    if response.status != 200:
        detail = f"HTTP {response.status}{_error_detail(body, account.key)}"
        raise ToolError(f"{service.title} answered {detail}. {_advice(response, account)}")
    if account.key:  # Redact the key, in case a result echoes it.
        body = body.replace(account.key.encode(), MARK.encode())
    return await invoke(partial(_results, body, service, count))


def _results(body: bytes, service: Service, count: int) -> list[dict[str, str]]:
    def line(text: str | None, length: int) -> str:
        return clip(plain(text or "") if service.returns_html else text or "", length)

    try:
        found = [each for each in service.results(json.loads(body)) if each.get(service.url_field)]
        return [
            {
                "title": line(each.get("title"), _MAX_TITLE_LENGTH),
                "url": each[service.url_field].strip(),
                "snippet": line(each.get(service.snippet_field), _MAX_SNIPPET_LENGTH),
            }
            for each in found[:count]
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ToolError(
            f"{service.title} answered, but not with search results in JSON. "
            "The user should check its address, web.search.base_url."
        ) from None


def _error_detail(body: bytes, key: str) -> str:
    """The service's error message. Each service nests the message under different keys."""
    try:
        detail = json.loads(body)
    except (ValueError, RecursionError):
        return ""
    while isinstance(detail, dict):
        detail = detail.get("error") or detail.get("detail") or detail.get("message")
    if not isinstance(detail, str):
        return ""
    # Redact before clipping, which could leave a part of the key that no longer matches.
    return f" ({clip(detail.replace(key, MARK) if key else detail, 300)})"


def _advice(response: "ClientResponse", account: Account) -> str:
    status = response.status
    if status == 429:
        return f"Its rate limit or quota is used up. {advice_to_wait(response)}"
    if status >= 500:
        return advice_to_wait(response)
    if status in _OUT_OF_CREDIT:
        return "The plan's limit is reached. Carry on without searching, and tell the user."
    if status == 403 and not account.key_variable:
        return "The user should add json to search.formats in the instance's settings.yml."
    if status in (401, 403) and account.key_variable:
        return f"The user should check the key in {account.key_variable}."
    if status in (400, 422) and account.key_variable:  # Google and Brave refuse a key this way.
        return f"Either the query or the key in {account.key_variable} is not valid."
    return "The user should check its address, web.search.base_url."
