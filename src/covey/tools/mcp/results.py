"""The SDK's types as plain JSON."""

from typing import TYPE_CHECKING

from covey.types.values import Json, decode

if TYPE_CHECKING:
    from mcp_types import CallToolResult, ContentBlock, Tool


def description_of(tool: "Tool") -> Json:
    hints = tool.annotations
    return {
        "name": tool.name,
        "description": tool.description or tool.title or "",
        # Providers refuse a schema without these two, which servers omit for tools of no arguments.
        "parameters": {"type": "object", "properties": {}} | tool.input_schema,
        "read_only": bool(hints and hints.read_only_hint),
        "idempotent": bool(hints and hints.idempotent_hint),
        # The hint means nothing on a read-only tool. Its default is true, but only a server that
        # says so is taken at its word, or every tool without annotations would ask.
        "destructive": bool(hints and hints.destructive_hint and not hints.read_only_hint),
    }


def value_of(result: "CallToolResult") -> Json:
    structured, text = result.structured_content, text_of(result)
    if structured is None:
        return text
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        # The SDK wraps a value that is no object, and gives the bare value as the text. If the
        # text is the whole object too, the key is the tool's own.
        try:
            if decode(text) == structured:
                return structured
        except ValueError:
            pass
        return structured["result"]
    return structured


def text_of(result: "CallToolResult") -> str:
    return "\n".join(map(_text, result.content))


def _text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link to the resource {block.name}: {block.uri}]"
    if block.type == "resource":
        text: str | None = getattr(block.resource, "text", None)
        kind = block.resource.mime_type or "binary"
        return f"[resource not shown: {block.resource.uri}, {kind}]" if text is None else text
    size = len(block.data.rstrip("=")) * 3 // 4
    return f"[{block.type} not shown: {block.mime_type}, {size} bytes]"
