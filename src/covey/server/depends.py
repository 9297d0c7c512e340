"""What routes ask FastAPI for."""

from typing import Annotated, Any

from fastapi import Depends, Request

from covey.project.server import Role
from covey.server.access import Caller
from covey.server.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.state.service
    return service


def _holding(role: Role) -> Any:
    async def caller(request: Request) -> Caller:
        found: Caller = request.state.identity.caller
        found.require(role)
        return found

    return Depends(caller)


Serving = Annotated[Service, Depends(_service)]
Viewer = Annotated[Caller, _holding("view")]
Runner = Annotated[Caller, _holding("run")]
Approver = Annotated[Caller, _holding("approve")]
