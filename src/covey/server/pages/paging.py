"""Cuts a list into numbered pages."""

from collections.abc import Sequence
from typing import TypeVar

from covey.journal.listing import existing_offset

T = TypeVar("T")


def paginate(items: Sequence[T], offset: int, limit: int) -> tuple[Sequence[T], dict[str, int]]:
    """One page, and its position for the pager. An offset past the end gives the last page."""
    offset = existing_offset(offset, limit, len(items))
    return items[offset : offset + limit], {"offset": offset, "limit": limit, "total": len(items)}
