"""A2A 1.0 in its JSON-RPC binding: a card and an endpoint for each agent."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from covey.execution.protocols import traits_of
from covey.project.built_in import SUPERVISOR
from covey.server.a2a import shapes, views
from covey.server.a2a.shapes import RpcError
from covey.server.a2a.tasks import Tasks
from covey.server.api.streams import EventStream
from covey.server.depends import CanRun, ServiceDep
from covey.server.service import Service
from covey.server.views import own_agents
from covey.types.errors import ConfigError, unknown
from covey.types.schema import explain
from covey.types.values import Json, as_text, decode_exact, digest, encode

CARD = "/.well-known/agent-card.json"
# Agents can be edited while the server runs, so clients keep a card only briefly.
CARD_MAX_AGE = 60
_JSON_TYPES = ("application/json", "application/a2a+json")
_METHODS: dict[str, tuple[type[shapes.Shape], Callable[[Tasks, Any], Awaitable[Json]]]] = {
    "SendMessage": (shapes.SendParams, Tasks.send),
    "SendStreamingMessage": (shapes.SendParams, Tasks.send_streaming),
    "GetTask": (shapes.TaskParams, Tasks.get),
    "ListTasks": (shapes.ListParams, Tasks.list_tasks),
    "CancelTask": (shapes.TaskParams, Tasks.cancel),
    "SubscribeToTask": (shapes.TaskParams, Tasks.subscribe),
}

router = APIRouter(include_in_schema=False)


@router.get(CARD)
async def root_card(request: Request, service: ServiceDep) -> Response:
    """The only agent's card, or else the card of the supervisor, who can delegate to all agents."""
    agents = await own_agents(service)
    if len(agents) == 1:
        return _cacheable(request, service, _card(request, service, agents[0]["name"]))
    card = _card(request, service, SUPERVISOR)
    card["skills"] += [views.skill(a["name"], a["description"], a["kind"]) for a in agents]
    return _cacheable(request, service, card)


@router.get("/a2a/{name:path}" + CARD)
async def agent_card(name: str, request: Request, service: ServiceDep) -> Response:
    return _cacheable(request, service, _card(request, service, name.removesuffix("/")))


@router.post("/a2a/{name:path}")
async def a2a(name: str, request: Request, caller: CanRun, service: ServiceDep) -> Response:
    """A missing role or an overloaded server is an HTTP error, and not a JSON-RPC error."""
    name, _ = service.agent(name.removesuffix("/"))  # Clients often join the URL with "/".
    tasks, id = Tasks(service, caller, name, request.is_disconnected), None
    try:
        _require_json(request.headers.get("content-type", ""))
        call = _parse_call(await request.body())
        id = call.id
        _require_version(request, call.method)
        result = await _dispatch(tasks, call)
    except RpcError as error:
        return _json(_reply(id, error=error.to_json()))
    if isinstance(result, AsyncGenerator):
        return EventStream(result, lambda item: f"data: {as_text(_reply(id, result=item))}\n\n")
    return _json(_reply(id, result=result))


def _card(request: Request, service: Service, name: str) -> Json:
    name, agent = service.agent(name)
    path = f"{quote(request.scope.get('root_path', ''))}/a2a/{quote(name, ':')}"
    url, traits = f"{request.url.scheme}://{request.url.netloc}{path}", traits_of(agent)
    skill = views.skill(name, agent.description, traits.kind, traits.input_schema)
    return views.card(name, agent.description, url, [skill])


def _cacheable(request: Request, service: Service, card: Json) -> Response:
    tag = f'"{digest(service.services.secrets.mask(card))}"'
    # Private, since a shared cache would give the card to clients without a token.
    headers = {"cache-control": f"private, max-age={CARD_MAX_AGE}", "etag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(encode(card), headers=headers, media_type="application/json")


def _require_json(content_type: str) -> None:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type and media_type not in _JSON_TYPES:
        problem = f"the body's Content-Type is {media_type}. Send it as application/json."
        raise RpcError(shapes.UNSUPPORTED_CONTENT, problem)


def _parse_call(body: bytes) -> shapes.RpcRequest:
    try:
        return shapes.RpcRequest.model_validate(decode_exact(body.decode()))
    except ValidationError as error:
        problem = f"the body should be one JSON-RPC request: {explain(error)}"
        raise RpcError(shapes.INVALID_REQUEST, problem) from None
    except ValueError as error:
        raise RpcError(shapes.NOT_JSON, f"the body is not JSON: {error}") from None


def _require_version(request: Request, method: str) -> None:
    """Without a version, a method with a slash, such as `message/send`, means version 0.3."""
    version = request.headers.get("a2a-version") or request.query_params.get("A2A-Version")
    version = version or ("0.3" if "/" in method else views.VERSION)
    if version.split(".")[:2] != views.VERSION.split("."):
        problem = f"A2A {version} is not served. Use {views.VERSION}."
        raise RpcError(shapes.UNSUPPORTED_VERSION, problem)


async def _dispatch(tasks: Tasks, call: shapes.RpcRequest) -> Json:
    if "PushNotificationConfig" in call.method:
        raise RpcError(shapes.NO_PUSH, "nothing is pushed. Use SubscribeToTask or GetTask.")
    if call.method == "GetExtendedAgentCard":
        raise RpcError(shapes.UNSUPPORTED, f"there is no extended card. Read {CARD}.")
    if call.method not in _METHODS:
        what = f"A2A {views.VERSION} method"
        raise RpcError(shapes.NO_SUCH_METHOD, unknown(what, call.method, _METHODS))
    shape, method = _METHODS[call.method]
    try:
        return await method(tasks, shape.model_validate(call.params or {}))
    except ValidationError as error:
        raise RpcError(shapes.INVALID_PARAMS, explain(error)) from None
    except ConfigError as error:
        raise RpcError(shapes.INVALID_PARAMS, str(error)) from None


def _reply(id: Json, **content: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, **content}


def _json(value: Json) -> Response:
    return Response(encode(value), media_type="application/json")
