"""Reads a document into passages. Everything here blocks, and may be called from any thread."""

from covey.documents.chunk import MAX_FILE_BYTES, Chunk, Unreadable
from covey.documents.formats import is_supported, passages

__all__ = ["MAX_FILE_BYTES", "VERSION", "Chunk", "Unreadable", "is_supported", "passages"]

VERSION = 2
"""Raise this whenever the passages of a file would change, so that indexes are built again."""
