"""The collections of one runtime. Their code is imported when one is first used."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from covey.execution.context import Context
from covey.execution.tool import Tool
from covey.guard.document_rules import DocumentRules, rules_on
from covey.guard.rules import Rule
from covey.journal.store import Store
from covey.knowledge.settings import CollectionSettings
from covey.state.memory.embedders import Embedders
from covey.types.errors import ConfigError, unknown
from covey.types.secrets import Secrets

if TYPE_CHECKING:
    from covey.knowledge.api import KnowledgeInRun
    from covey.knowledge.collection import Collection
    from covey.knowledge.files import Readable


class Library:
    def __init__(
        self,
        settings: Mapping[str, CollectionSettings],
        store: Store,
        embedders: Embedders,
        secrets: Secrets,
        readable: Callable[[], "Readable"],
    ) -> None:
        self._settings, self._store = settings, store
        self._collections: dict[str, Collection] = {}
        self._tools: dict[tuple[str, ...], list[Tool]] = {}
        self.has_collections = bool(settings)
        # A file's name can tell as much as its text, so listings leave it out too.
        self._access = [
            (entry, rules_on(entry.paths, ("read", "list", "glob"), f"knowledge.{name}.access"))
            for name, each in settings.items()
            for entry in each.access
        ]
        untrusted = [
            rule
            for name, each in settings.items()
            if each.untrusted
            for rule in rules_on(each.paths, ["read"], f"knowledge.{name}.untrusted")
        ]
        self.rules = DocumentRules(self._hidden_from, untrusted)
        self._shared = (store, embedders, secrets, readable, self.rules)

    def _hidden_from(self, user: str | None, labels: Mapping[str, str]) -> list[Rule]:
        return [r for entry, rules in self._access if not entry.admits(user, labels) for r in rules]

    def problem_with(self, name: str) -> str | None:
        if name in self._settings:
            return None
        if self._settings:
            return unknown("collection", name, self._settings)
        return f'unknown collection "{name}". Declare it under `knowledge` in covey.yaml.'

    def collection(self, name: str) -> "Collection":
        from covey.knowledge.collection import Collection

        if problem := self.problem_with(name):
            raise ConfigError(problem)
        new = self._collections.get(name) or Collection(name, self._settings[name], *self._shared)
        return self._collections.setdefault(name, new)

    def tools(self, names: Sequence[str]) -> list[Tool]:
        """`search_knowledge` and `read_knowledge`, for these collections and no others."""
        from covey.knowledge.tools import tools_for

        if (key := tuple(names)) not in self._tools:
            self._tools[key] = tools_for([*map(self.collection, dict.fromkeys(names))])
        return self._tools[key]

    def in_run(self, name: str, ctx: Context) -> "KnowledgeInRun":
        from covey.knowledge.api import KnowledgeInRun

        return KnowledgeInRun(self.tools([name])[0], ctx)

    async def remove_undeclared(self) -> list[str]:
        """Drop the passages of the collections that the settings no longer have."""
        from covey.journal.connection import Db
        from covey.journal.documents import DocumentRows, collections

        def remove(db: Db) -> list[str]:
            names = [each for each in collections(db) if each not in self._settings]
            for name in names:
                rows = DocumentRows(db, name)
                rows.remove(rows.others_than(()))
            return names

        return list(await self._store.change(remove))
