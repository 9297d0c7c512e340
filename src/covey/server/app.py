"""`Server`: the ASGI app, made of all the routes and the request guard."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from covey import __version__
from covey.runtime.runtime import Runtime, config_of, manager_of
from covey.server import api, chat, hooks, pages
from covey.server.a2a import routes as a2a
from covey.server.access import Tokens
from covey.server.masking import masking
from covey.server.mcp import routes as mcp
from covey.server.middleware import HEALTH, RequestGuard
from covey.server.pages.rendering import error_response
from covey.server.problems import Refused, problem
from covey.server.service import Service
from covey.server.user_tokens import UserTokens
from covey.types.errors import ConfigError, CoveyError
from covey.types.schema import dotted


class Server:
    """An ASGI app that serves a runtime. `token` is the owner's token, which has every role.

    An app that mounts this server must enter its `lifespan`. Leaving the lifespan closes the
    runtime. Unfinished runs stay resumable, and continue when a server next starts.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        token: str | None = None,
        hosts: Iterable[str] = (),
        deps: Any = None,
    ) -> None:
        config = config_of(runtime)
        settings = config.settings.server
        tokens = Tokens(token, settings.tokens, config.env)
        for secret in tokens.secrets:
            config.secrets.add(secret)
        users = UserTokens(settings.jwt, config.env, config.secrets) if settings.jwt else None
        self._runtime, self._deps = runtime, deps
        self._service: Service | None = None
        hosts = [*settings.hosts, *([hosts] if isinstance(hosts, str) else hosts)]
        max_bytes = config.settings.limits.input_bytes
        self._guard = RequestGuard(_routes(), tokens, users, hosts, max_bytes)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """The context manager that an app which mounts this server must enter."""
        service = Service(self._runtime, await manager_of(self._runtime), self._deps)
        async with self._runtime, service.running():
            self._service = service
            try:
                yield
            finally:
                self._service = None

    def end_streams(self) -> None:
        """Call this when shutdown begins, or the shutdown will wait for open event streams."""
        if self._service:
            self._service.begin_closing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Router(lifespan=self.lifespan)(scope, receive, send)
        elif self._service is None:
            message = (
                "the server has not been started. Enter its lifespan in the app that mounts it."
            )
            await problem(Refused(503, "not_started", message))(scope, receive, send)
        else:
            scope["state"] = {**scope.get("state", {}), "service": self._service}
            await self._guard(scope, receive, masking(send, self._service.services.secrets))


def _routes() -> FastAPI:
    app = FastAPI(
        title="covey",
        version=__version__,
        openapi_url=f"{api.PREFIX}/openapi.json",
        docs_url=None,  # Those pages load their scripts from elsewhere.
        redoc_url=None,
        # Runs are traced separately, and request traces would contain tokens and prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (CoveyError, HTTPException, RequestValidationError), _handle_error
        ),
    )
    app.include_router(api.router)
    app.include_router(hooks.router)
    app.include_router(mcp.router)
    app.include_router(a2a.router)
    app.include_router(chat.router)
    app.include_router(pages.router)

    @app.head(HEALTH, include_in_schema=False)
    @app.get(HEALTH, tags=["project"], openapi_extra={"security": []})
    async def healthz() -> dict[str, str]:
        """Needs no token."""
        return {"status": "ok"}

    default_openapi = app.openapi

    def openapi() -> dict[str, Any]:
        document = default_openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        messages = (f"{dotted(each['loc'])}: {each['msg']}" for each in error.errors()[:10])
        error = ConfigError("; ".join(messages))
    elif isinstance(error, HTTPException):
        error = Refused(error.status_code, "config", error.detail)
    assert isinstance(error, CoveyError)
    return error_response(request, error)
