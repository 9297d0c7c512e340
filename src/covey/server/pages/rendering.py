"""Renders templates, and supplies the values that all templates share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from covey.server import api, views
from covey.server.identity import Identity, KeyNeeded, path_of
from covey.server.pages import assets, figures, text
from covey.server.problems import problem, status_of
from covey.types.errors import CoveyError
from covey.types.secrets import Secrets
from covey.types.values import as_text, clip
from covey.workflows.patterns.supervisor.pattern import answer_in


@dataclass(frozen=True, slots=True)
class Links:
    """Builds URLs that work wherever the app is mounted. Empty parameters are left out."""

    request: Request

    def page(self, *parts: str, **query: object) -> str:
        path = "/".join(quote(part, safe=":@") for part in parts)
        address = f"{quote(self.request.scope.get('root_path', ''))}/{path}"
        return f"{address}?{given}" if (given := _encoded(query)) else address

    def api(self, *parts: str, **query: object) -> str:
        return self.page(*api.PREFIX.split("/")[1:], *parts, **query)

    def asset(self, name: str) -> str:
        return self.page("static", assets.version(), name)

    def here(self, **changes: object) -> str:
        return "?" + _encoded({**self.request.query_params, **changes, "token": None})


def _encoded(query: Mapping[str, object]) -> str:
    return urlencode({key: value for key, value in query.items() if value not in (None, "")})


async def render(request: Request, template: str, **values: Any) -> HTMLResponse:
    waiting = await request.state.service.store.count_approvals(None)
    return _response(request, template, waiting=waiting, **values)


def wants_page(request: Request) -> bool:
    return _accepts_html(request) and not path_of(request).startswith(f"{api.PREFIX}/")


def error_response(request: Request, error: CoveyError) -> Response:
    """A page for a browser, and JSON for any other client."""
    if isinstance(error, KeyNeeded) and request.method == "GET" and _accepts_html(request):
        return _loader(request)
    return _error_page(request, error) if wants_page(request) else problem(error)


def _accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _loader(request: Request) -> HTMLResponse:
    """An empty page, whose script asks for the same address again with the session's key."""
    is_page = wants_page(request)
    response = _response(request, "loader.html", is_page=is_page)
    response.headers["Covey-Loader"] = "1"  # Stops the script from reloading the loader forever.
    return response if is_page else _with_status(response, HTTPStatus.UNAUTHORIZED)


def _error_page(request: Request, error: CoveyError) -> HTMLResponse:
    status = HTTPStatus(status_of(error))
    template = "error.html" if getattr(request.state, "identity", None) else "locked.html"
    response = _response(request, template, waiting=0, status=status, message=str(error))
    return _with_status(response, status)


def _with_status(response: HTMLResponse, status: HTTPStatus) -> HTMLResponse:
    response.status_code = status.value
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _response(request: Request, template: str, **values: Any) -> HTMLResponse:
    identity: Identity | None = getattr(request.state, "identity", None)
    service = request.state.service
    project = identity and views.project(service)
    common = {
        "to": Links(request),
        "me": identity and identity.caller,
        "new_key": identity and identity.new_key,
    }
    # Mask first: once a template has escaped, cut or formatted a secret, it no longer matches.
    values = _masked(values | {"project": project}, service.services.secrets)
    html = _templates().get_template(template).render(common | values)
    return HTMLResponse(html.encode(errors="replace"))


def _masked(value: Any, secrets: Secrets) -> Any:
    if isinstance(value, str):
        return type(value)(secrets.redact(str(value)))  # Markup stays markup.
    if isinstance(value, dict):
        return {_masked(key, secrets): _masked(each, secrets) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, secrets) for each in value]
    if is_dataclass(value) and not isinstance(value, type):
        masked = {f.name: _masked(getattr(value, f.name), secrets) for f in fields(value)}
        return replace(value, **masked)
    return value


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("covey.server.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (
        *(text.visible, text.pretty, text.highlight, text.markdown, text.link_citations),
        *(as_text, clip, answer_in),
        *(figures.count, figures.money, figures.tokens),
        *(figures.duration, figures.elapsed, figures.relative),
    )
    templates.filters |= {each.__name__: each for each in filters}
    return templates
