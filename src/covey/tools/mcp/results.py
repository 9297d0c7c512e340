"""The SDK's types as plain JSON. Code gets a result's value, and a model gets all of it."""

import base64
import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from covey.types.messages import File
from covey.types.values import Json, as_text, decode

if TYPE_CHECKING:
    from mcp_types import (
        BlobResourceContents,
        CallToolResult,
        ContentBlock,
        ReadResourceResult,
        TextResourceContents,
        Tool,
    )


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
        "open_world": not (hints and hints.open_world_hint is False),
    }


def value_of(result: "CallToolResult") -> Json:
    structured, text = result.structured_content, text_of(result)
    if structured is None:
        return text
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        # The SDK wraps a value that is no object, and gives the bare value as the text. If the
        # text is the whole object too, the key is the tool's own.
        return structured if _represents(text, structured) else structured["result"]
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


def raw(result: "CallToolResult | ReadResourceResult") -> Json:
    """The result in the protocol's own JSON, in which binary data is base64."""
    parts = {"content", "structured_content", "contents"}
    return result.model_dump(mode="json", by_alias=True, exclude_none=True, include=parts)


def reason_of(error: "CallToolResult") -> str:
    lines = [*map(_text, _additional_blocks(error))]
    if error.structured_content:
        lines.append(as_text(value_of(error)))
    return "\n".join(lines) or "no reason given"


def value_for_model(result: "CallToolResult") -> object:
    parts = [part for block in _additional_blocks(result) for part in _for_model(block)]
    if result.structured_content is None:
        return _joined(parts)
    return _joined([*parts, as_text(value_of(result))]) if parts else value_of(result)


def contents_for_model(result: "ReadResourceResult") -> object:
    if len(result.contents) == 1:
        return _joined([_contents(result.contents[0])])
    return _joined(part for each in result.contents for part in _labelled(each))


def _additional_blocks(result: "CallToolResult") -> "list[ContentBlock]":
    """The blocks, without the text that servers add only to repeat the structured content."""
    if (structured := result.structured_content) is None:
        return result.content
    value = value_of(result)
    texts = [block.text for block in result.content if block.type == "text"]
    if isinstance(value, list) and len(value) == len(texts) and all(map(_represents, texts, value)):
        return [block for block in result.content if block.type != "text"]  # One for each item.
    return [
        block
        for block in result.content
        if not (block.type == "text" and _represents(block.text, structured, value))
    ]


def _represents(text: str, *values: Json) -> bool:
    """Whether `text` is one of the values, as it is or as JSON."""
    with contextlib.suppress(ValueError):
        return text in values or decode(text) in values
    return False


def _for_model(block: "ContentBlock") -> list[str | File]:
    if block.type == "image":
        image = _file("image", block.data)
        return [image if image and image.is_image else _text(block)]
    if block.type == "resource":
        return _labelled(block.resource)
    if block.type == "resource_link" and block.description:
        return [f"{_text(block)} {block.description}"]
    return [_text(block)]


def _labelled(resource: "TextResourceContents | BlobResourceContents") -> list[str | File]:
    return [f"[resource {resource.uri}]", _contents(resource)]


def _contents(resource: "TextResourceContents | BlobResourceContents") -> str | File:
    if (text := getattr(resource, "text", None)) is not None:
        return str(text)
    file = _file(resource.uri, getattr(resource, "blob", ""))
    if file and file.is_image:
        return file
    if file and not file.is_media and b"\0" not in file.data:
        with contextlib.suppress(ValueError):  # Servers send any file as a blob, text included.
            return file.data.decode()
    return f"[resource not shown: {resource.uri}, {resource.mime_type or 'binary'}]"


def _file(name: str, data: str) -> File | None:
    """Its type comes from its bytes, since a provider refuses an image with a wrong one."""
    with contextlib.suppress(ValueError):
        return File(name, base64.b64decode(data))
    return None


def _joined(parts: Iterable[str | File]) -> str | list[str | File]:
    """One text, or a list if there are images."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts
