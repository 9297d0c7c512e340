"""`request_access`: how an agent asks the guardian for a resource."""

from covey.execution.context import Context
from covey.execution.tool import Tool
from covey.guard.bounds import bounds_of
from covey.guard.grants.guardian import GuardianSettings
from covey.tools.function import function_tool
from covey.types.errors import ToolError
from covey.types.grant import ANY_SCOPE
from covey.types.values import Json

_DESCRIPTION = (
    "Ask for access to a guarded resource, before calling a tool that needs it. A grant lasts a "
    "few minutes and is yours alone. The tools find it by themselves."
)


async def request_access(
    resource: str, justification: str, ctx: Context, scope: str = ANY_SCOPE
) -> Json:
    """
    Args:
        resource: Its name.
        justification: What you will do with it, and why the task needs that.
        scope: The part of it that you need.
    """
    grant = await bounds_of(ctx).guardian.request(ctx, resource, scope, justification)
    if grant.status != "active":  # This step has run before.
        raise ToolError(f"the grant for {resource} is {grant.status}")
    return grant.to_json()


def access_tool(settings: GuardianSettings) -> Tool:
    lines = [
        f"- {name}: {each.description}" + f" (scopes: {', '.join(each.scopes)})" * bool(each.scopes)
        for name, each in settings.resources.items()
    ]
    description = "\n".join([_DESCRIPTION, "", "Resources:", *lines])
    return function_tool(
        request_access, description=description, subject="resource", idempotent=True
    )
