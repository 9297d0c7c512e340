"""The search services: how to build each request, and where the response holds the results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, TypeAlias

from covey.types.values import Json

ServiceName: TypeAlias = Literal["brave", "tavily", "searxng", "google"]


@dataclass(frozen=True, slots=True, repr=False)
class SearchRequest:
    """A POST if `body` is set, and otherwise a GET."""

    path: str
    params: Mapping[str, str | int] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Json = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    title: str
    base_url: str | None
    key_variable: str | None
    request: Callable[["Account", str, int], SearchRequest]
    results: Callable[[Any], Any]
    """Finds the list of results in a response. Raises if the response has another shape."""
    url_field: str = "url"
    snippet_field: str
    returns_html: bool = False
    """Whether titles and snippets are HTML."""
    ends: date | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Account:
    service: Service
    base_url: str
    key_variable: str | None
    key: str
    engine_id: str


def _brave_request(account: Account, query: str, count: int) -> SearchRequest:
    headers = {"X-Subscription-Token": account.key}
    return SearchRequest("/res/v1/web/search", {"q": query, "count": count}, headers)


def _tavily_request(account: Account, query: str, count: int) -> SearchRequest:
    body = {"query": query, "max_results": count, "search_depth": "basic"}
    return SearchRequest("/search", headers={"Authorization": f"Bearer {account.key}"}, body=body)


def _searxng_request(account: Account, query: str, count: int) -> SearchRequest:
    return SearchRequest("/search", {"q": query, "format": "json"})


def _google_request(account: Account, query: str, count: int) -> SearchRequest:
    engine = {"key": account.key, "cx": account.engine_id}
    return SearchRequest("/customsearch/v1", {**engine, "q": query, "num": count})


# Brave and Google leave the list out when nothing is found.
SERVICES: dict[ServiceName, Service] = {
    "brave": Service(
        title="Brave Search",
        base_url="https://api.search.brave.com",
        key_variable="BRAVE_API_KEY",
        request=_brave_request,
        results=lambda answer: (answer.get("web") or {}).get("results", []),
        snippet_field="description",
        returns_html=True,
    ),
    "tavily": Service(
        title="Tavily",
        base_url="https://api.tavily.com",
        key_variable="TAVILY_API_KEY",
        request=_tavily_request,
        results=lambda answer: answer["results"],
        snippet_field="content",
    ),
    "searxng": Service(
        title="SearXNG",
        base_url=None,
        key_variable=None,
        request=_searxng_request,
        results=lambda answer: answer["results"],
        snippet_field="content",
    ),
    "google": Service(
        title="Google Custom Search",
        base_url="https://www.googleapis.com",
        key_variable="GOOGLE_API_KEY",
        request=_google_request,
        results=lambda answer: answer.get("items", []),
        url_field="link",
        snippet_field="snippet",
        ends=date(2027, 1, 1),
    ),
}
