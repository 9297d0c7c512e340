"""Reads request bodies without rounding a number or choosing between duplicate keys."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from covey.types.values import InexactJson, decode_exact


class ExactRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_exactly(request: Request) -> Response:
            return await handle(_ExactRequest(request.scope, request.receive))

        return handle_exactly


class _ExactRequest(Request):
    async def json(self) -> Any:
        try:
            return decode_exact((await self.body()).decode("utf-8-sig"))
        except InexactJson as error:
            raise HTTPException(422, f"the body cannot be used: {error}") from None
        except ValueError:
            return await super().json()  # FastAPI reports ordinary syntax errors itself.
