"""FastAPI dependencies: the service, a caller with a required role, and paging parameters."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import Depends, Query, Request

from covey.project.server import Role
from covey.server.access import Caller
from covey.server.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.state.service
    return service


def _checked_caller(check: Callable[[Caller], None]) -> Any:
    async def caller(request: Request) -> AsyncIterator[Caller]:
        found: Caller = request.state.identity.caller
        check(found)
        with found.generic_errors():
            yield found

    return Depends(caller, scope="function")


def _require_role(role: Role) -> Any:
    return _checked_caller(lambda caller: caller.require(role))


ServiceDep = Annotated[Service, Depends(_service)]
CanView = Annotated[Caller, _require_role("view")]
CanRun = Annotated[Caller, _require_role("run")]
CanApprove = Annotated[Caller, _require_role("approve")]
CanGiveFeedback = Annotated[Caller, _checked_caller(Caller.require_feedback_role)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0)]
