"""The JSON API. Within a version, routes and fields are only ever added."""

from fastapi import APIRouter

from covey.server.api import approvals, feedback, project, runs, session, state, streams, trace
from covey.server.api.shapes import Problem

PREFIX = "/api/v1"

router = APIRouter(prefix=PREFIX, responses={"4XX": {"model": Problem}})
for part in (runs, streams, approvals, feedback, project, session, state, trace):
    router.include_router(part.router)
