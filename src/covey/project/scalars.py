"""Keeps YAML from turning a postcode, a hash or a phone number into a different value."""

import re
from typing import TYPE_CHECKING

from covey.types.values import clip

if TYPE_CHECKING:
    from ruamel.yaml.nodes import Node

# In a file of settings, the values under these keys are data.
DATA_KEYS = ("input", "default", "enum", "const")
# The keys of these mappings are names that the user chose, so `input` there is not a keyword.
_USER_NAMED_MAPPINGS = (
    *("properties", "patternProperties", "dependentSchemas", "$defs", "definitions"),
    *("orchestration", "branches", "variants", "teams", "blackboards", "resources", "pools"),
    *("providers", "models", "tiers", "chains", "mcp_servers", "shares", "priorities", "trust"),
)

_TEXT_TAG = "tag:yaml.org,2002:str"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_LEADING_ZERO = re.compile(r"0[0-9]")
# An exponent needs a point or a sign, since 12e34 may well be a hash or a part number.
_PLAIN_NUMBER = re.compile(
    r"-?(?!0[0-9])(?:[0-9]+(?:[eE][-+][0-9]+)?|[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?)"
)


class AmbiguousValue(Exception):
    """Valid YAML whose parsed value would differ from what was written. Lines count from 0."""

    def __init__(self, node: "Node", message: str) -> None:
        super().__init__(message)
        self.line: int = node.start_mark.line


def keep_as_written(root: "Node", *, is_data: bool) -> None:
    """Tag scalars such as `0150` as text. Raises `AmbiguousValue` if the type is unclear.

    In a setting, `1_000` and `0x10` stay numbers, because the setting's type is checked.
    """
    pending, seen = [(root, is_data, False)], set()
    while pending:
        node, in_data, has_names = entry = pending.pop()
        if entry in seen:  # An alias.
            continue
        seen.add(entry)
        kind = getattr(node, "id", "")
        if kind == "mapping":
            _check_keys(node, in_data=in_data)
            # Beside routing rules, `default` holds steps.
            has_routes = any(key.value == "routing_rules" for key, _ in node.value)
            for key, child in node.value[::-1]:
                is_keyword = not (has_names or (has_routes and key.value == "default"))
                keyword = key.value if is_keyword else None
                holds_data = in_data or keyword in DATA_KEYS
                pending.append((child, holds_data, keyword in _USER_NAMED_MAPPINGS))
        elif kind == "sequence":
            pending += [(child, in_data, False) for child in node.value[::-1]]
        elif node.tag in _NUMBER_TAGS:
            _check_number(node, in_data=in_data)


def _check_number(node: "Node", *, in_data: bool) -> None:
    written = node.value
    if _LEADING_ZERO.match(written):
        node.tag = _TEXT_TAG
    elif in_data and not _PLAIN_NUMBER.fullmatch(written) and re.search("[0-9]", written):
        raise AmbiguousValue(
            node,
            f"{clip(written, 40)} could be a number or text. "
            "Write a plain number, such as 1000 or 0.5, or put quotes around it.",
        )


def _check_keys(mapping: "Node", *, in_data: bool) -> None:
    """The parser misses a repeated key beside a merge (`<<`), and tells 1 from "1"."""
    from ruamel.yaml.constructor import ConstructorError

    written = set()
    for key, _ in mapping.value:
        if not isinstance(key.value, str):
            if in_data:
                raise AmbiguousValue(key, "a key should be text. Put quotes around it.")
        elif key.tag != _MERGE_TAG:
            if key.value in written:
                raise ConstructorError(None, None, f'duplicate key "{key.value}"', key.start_mark)
            written.add(key.value)
            if in_data or _LEADING_ZERO.match(key.value):
                key.tag = _TEXT_TAG
