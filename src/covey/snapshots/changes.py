"""A step's changes to files, as the journal has them: a note, and each version as a text."""

from collections.abc import Iterable, Sequence

from covey.execution.frame import Frame
from covey.execution.threads import invoke
from covey.journal.references import name_of
from covey.journal.store import Store
from covey.snapshots.versions import Change, Version
from covey.types.limits import MB
from covey.types.values import Json

_BYTES_PER_WRITE = 8 * MB


async def store_versions(frame: Frame, versions: Iterable[Version | None]) -> None:
    """Versions are kept for as long as the run is, and are encrypted if the journal is."""
    page, size = dict[str, str](), 0
    for version in filter(None, versions):
        text = version.text
        page[name_of(text)] = text
        if (size := size + len(text)) > _BYTES_PER_WRITE:
            await frame.run.journal_call(frame.run.writer.attach(page))
            page, size = {}, 0
    if page:
        await frame.run.journal_call(frame.run.writer.attach(page))


async def stored_changes(frame: Frame, changes: Sequence[Change], **facts: Json) -> Json:
    """Store the versions. Returns the `changes` by their names, with the time and `facts`."""
    await store_versions(frame, (version for each in changes for version in each[1:]))
    names = await invoke(lambda: [[path, *(e and e.name for e in pair)] for path, *pair in changes])
    return {"changes": names, "at": frame.run.clock.now()} | {k: v for k, v in facts.items() if v}


async def load_version(store: Store, name: str | None) -> Version | None:
    if name is None:
        return None
    return Version.of(name, await store.attachment(name.partition(":")[2]))


async def load_changes(store: Store, notes: Iterable[Json]) -> list[Change]:
    """Oldest first."""
    return [
        Change(path, await load_version(store, before), await load_version(store, after))
        for note in sorted(notes, key=lambda each: each["at"])
        for path, before, after in note["changes"]
    ]


def reversed_changes(changes: Sequence[Change]) -> list[Change]:
    return [Change(path, after, before) for path, before, after in reversed(changes)]
