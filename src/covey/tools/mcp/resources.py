"""A server's resources, offered as two more tools so that the policy and the journal apply."""

from typing import TYPE_CHECKING

from covey.types.values import Json

if TYPE_CHECKING:
    from mcp_types import Resource, ResourceTemplate

_LISTED = {"uri", "uri_template", "name", "title", "description", "mime_type", "size"}
_URI = {"type": "string", "description": "From the list, a filled-in template, or a tool's link."}
_HINTS = {"read_only": True, "idempotent": True, "destructive": False}

TOOLS: list[Json] = [
    {
        "name": "list_resources",
        "description": "List the documents and data that this server has, with their URIs.",
        "parameters": {"type": "object", "properties": {}},
        "method": "resources/list",
        **_HINTS,
    },
    {
        "name": "read_resource",
        "description": "Read one of this server's resources.",
        "parameters": {"type": "object", "properties": {"uri": _URI}, "required": ["uri"]},
        "method": "resources/read",
        **_HINTS,
    },
]


def listing_of(resources: "list[Resource]", templates: "list[ResourceTemplate]") -> Json:
    def listed(each: "Resource | ResourceTemplate") -> Json:
        return each.model_dump(mode="json", by_alias=True, exclude_none=True, include=_LISTED)

    return {"resources": [*map(listed, resources)], "templates": [*map(listed, templates)]}
