"""What `runtime.knowledge(name)` and `ctx.knowledge(name)` return."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from covey.execution.context import Context
from covey.execution.tool import Tool
from covey.types.passages import Passage, passages_shown

if TYPE_CHECKING:
    from covey.knowledge.collection import Collection
    from covey.knowledge.sync import Progress, SyncReport


class Knowledge:
    """A collection of documents, outside any run."""

    def __init__(self, collection: "Collection") -> None:
        self._collection = collection

    async def search(
        self,
        query: str,
        limit: int = 5,
        *,
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list[Passage]:
        """Best first. Restricted documents need a `user` or `labels` that may see them."""
        is_visible = self._collection.visibility_for(user, labels or {})
        found = await self._collection.search(query, limit, is_visible)
        return [passage for passage, _ in found]

    async def sync(self, progress: "Progress | None" = None) -> "SyncReport":
        """Index now, and not at the next search. `progress(done, total)` counts files."""
        return await self._collection.sync(progress)


class KnowledgeInRun:
    """A collection of documents, for a function. Each search is a step."""

    def __init__(self, search: Tool, ctx: Context) -> None:
        self._search, self._ctx = search, ctx

    async def search(self, query: str, limit: int = 5) -> list[Passage]:
        found = await self._ctx.call_tool(self._search, {"query": query, "limit": limit})
        return passages_shown(found, with_scores=True)
