"""The web UI. Pages are rendered from `views`, and change things only through the JSON API."""

from fastapi import APIRouter

from covey.server.pages import assets, conversation, evaluations, project, runs, trace
from covey.server.pages.rendering import error_page, is_navigation, loader, wants_page

__all__ = ["error_page", "is_navigation", "loader", "router", "wants_page"]

router = APIRouter(include_in_schema=False)
for part in (runs, conversation, evaluations, trace, project, assets):
    router.include_router(part.router)
