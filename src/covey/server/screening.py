"""Whether the project screens answers, so that a client must not see what they were made from."""

from fnmatch import fnmatchcase

from covey.execution.calls import Middleware
from covey.execution.middleware.hooks import Hook
from covey.server.service import Service


def screens_answers(service: Service) -> bool:
    return any(_may_change_answers(each) for _, each in service.services.config.middleware)


def _may_change_answers(middleware: Middleware) -> bool:
    """Whether this could take out of an answer what a tool's result would already have shown."""
    if getattr(middleware, "watch", False):
        return False
    if not isinstance(middleware, Hook):
        return True
    sees_answers = any(fnmatchcase(each, middleware.action) for each in ("agent", "group", "model"))
    return middleware.phase == "after" and middleware.tool is None and sees_answers
