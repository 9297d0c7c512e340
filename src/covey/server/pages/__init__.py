"""The web UI. Pages are rendered from `views`, and change things only through the JSON API."""

from fastapi import APIRouter

from covey.server.pages import assets, conversation, evaluations, project, runs, trace

router = APIRouter(include_in_schema=False)
for part in (runs, conversation, evaluations, trace, project, assets):
    router.include_router(part.router)
