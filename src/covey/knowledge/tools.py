"""`search_knowledge` and `read_knowledge`. Models read their docstrings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from covey.execution.context import Context, frame_of
from covey.execution.tool import Tool
from covey.guard.bounds import bounds_of
from covey.knowledge.collection import MAX_QUERY_LENGTH, Collection, Found
from covey.knowledge.files import Visibility, visibility_in
from covey.tools.function import function_tool
from covey.types.errors import ToolError
from covey.types.passages import SEARCH_KNOWLEDGE
from covey.types.values import Json

Neighbours = Annotated[int, Field(ge=0, le=10)]


def tools_for(collections: Sequence[Collection]) -> list[Tool]:
    async def search_knowledge(
        query: Annotated[str, Field(max_length=MAX_QUERY_LENGTH)],
        ctx: Context,
        limit: Annotated[int, Field(ge=1, le=50)] = 5,
    ) -> Json:
        """Search the documents, and get the best passages first.

        In your answer, cite each passage that you rely on by its id in square brackets, after the
        claim. Put only a passage's exact words in quotation marks. Both are checked. If the
        passages do not have the answer, search with other words, or say so.
        """
        found = [
            (each, hit)
            for each in collections
            for hit in await each.search(query, limit, _visibility(ctx))
        ]
        return await _shown(sorted(found, key=lambda each: -each[1][0].score)[:limit], ctx)

    async def read_knowledge(
        id: str, ctx: Context, before: Neighbours = 1, after: Neighbours = 1
    ) -> Json:
        """Read a passage together with the passages before and after it in its document."""
        for each in collections:
            if found := await each.around(id.strip("[] "), before, after, _visibility(ctx)):
                return await _shown([(each, hit) for hit in found], ctx)
        raise ToolError(f'there is no passage "{id}". Its document may have changed. Search again.')

    # The first search indexes the documents, which no limit on one call should cut short.
    search, read = (
        function_tool(each, read_only=True, timeout=math.inf)
        for each in (search_knowledge, read_knowledge)
    )
    listed = [
        f"- {each.name}: {each.settings.description}".removesuffix(": ") for each in collections
    ]
    description = "\n".join([search.description, "", "The documents are:", *listed])
    return [replace(search, description=description), read]


def _visibility(ctx: Context) -> Visibility:
    """From the run's user and labels, and the agent's rules. No argument of a model has a part."""
    return visibility_in(bounds_of(ctx).workspace)


async def _shown(found: Sequence[tuple[Collection, Found]], ctx: Context) -> Json:
    frame, bounds = frame_of(ctx), bounds_of(ctx)
    places = {place: collection.settings.untrusted for collection, (_, place) in found}
    await bounds.files.taint_places(frame, SEARCH_KNOWLEDGE, places, bounds)
    passages = (passage.to_json() | {"score": round(passage.score, 3)} for _, (passage, _) in found)
    return [
        {key: value for key, value in each.items() if value and key != "location"}
        for each in passages
    ]
