"""A provider's embedding model, through the `/embeddings` route of OpenAI's API."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.types.values import Json

if TYPE_CHECKING:
    from covey.models.registry import Models


class ProviderEmbedder:
    def __init__(self, name: str, open_models: Callable[[], "Models"]) -> None:
        self.name, self._open_models = name, open_models

    async def embed(self, texts: list[str]) -> list[Json]:
        # Each call has its own connections, since any event loop of a runtime may make one.
        async with contextlib.aclosing(self._open_models()) as models:
            return await models.embed(self.name, texts)
