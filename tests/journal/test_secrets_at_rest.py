"""Runs get their secrets back exactly, screens get them masked, and none is in the clear."""

import os
from functools import partial

import pytest

from covey import JournalError, Runtime
from covey.journal.boards import BoardRows, Change, Entry
from covey.journal.codec import masked
from covey.journal.keyring import EncryptingKeyring, Keyring
from covey.journal.listing import Selection
from covey.journal.memories import MemoryRows
from covey.journal.sqlite.rekey import rekey
from covey.journal.writer import batch_of
from covey.runtime.runtime import config_of
from covey.types import events as ev
from covey.types.outcome import Outcome
from covey.types.secrets import Secrets

SECRET, KEY = 'hunter2-"é"-hunter2', "a long enough passphrase"
LONG = f"{'words ' * 200}{SECRET}"


def events():
    task = {"prompt": f"{'x' * 190}{SECRET}", "history": [{"text": SECRET}] * 20}
    who = {"labels": {"token": SECRET, "team": "blue"}, "user": f"user-{SECRET}"}
    return [
        ev.RunStarted(run="a", seq=1, agent="clerk", task=task, terms=ev.Terms(), **who),
        ev.StepCompleted(run="a", seq=2, step=f"clerk/{SECRET}", value={SECRET: [LONG]}),
    ]


async def write(journal, key=None):
    async with Runtime(journal=journal, journal_key=key, secrets=[SECRET]) as runtime:
        store = config_of(runtime).store
        store.release(await store.create(batch_of(events())))


async def assert_kept(journal, key):
    """In a runtime that was never told the secret."""
    async with Runtime(journal=journal, journal_key=key) as runtime:
        store = config_of(runtime).store
        (info,) = await runtime.runs(labels={"team": "blue"})
        shown = [info, await runtime.events("a"), await store.ends("a")]

        assert "hunter" not in repr(shown)
        assert info.labels == {"token": "[redacted]", "team": "blue"}
        assert await runtime.runs(labels={"token": SECRET}) == [info]
        assert await runtime.runs(user=f"user-{SECRET}") == [info]
        assert await store.runs(Selection(search="hunter2")) == []
        assert await store.verified_events("a") == events()
        assert await store.ends("a", verified=True) == tuple(events())
        assert (await runtime.verify("a")).problem is None


@pytest.mark.parametrize("key", [None, KEY])
async def test_secrets_are_encrypted_and_teach_the_reader_to_mask_them(tmp_path, key):
    await write(journal := tmp_path / "journal.db", key)

    assert b"hunter" not in journal.read_bytes()
    await assert_kept(journal, key)


async def test_the_list_of_secrets_survives_rekey(tmp_path):
    await write(journal := tmp_path / "journal.db")

    rekey(journal, None, KEY)

    await assert_kept(journal, KEY)


@pytest.mark.postgres
@pytest.mark.parametrize("key", [None, KEY])
async def test_secrets_stay_encrypted_in_a_copy(tmp_path, postgres, key):
    from covey.journal.keyring import EncryptionSettings
    from covey.journal.postgres.copy import copy
    from covey.project.settings import location_of

    await write(journal := tmp_path / "journal.db")
    url = f"{postgres.url}?schema=secrets_{bool(key):d}"

    copy(journal, location_of(url, tmp_path, {}, "TARGET"), EncryptionSettings(), key)

    await assert_kept(url, key)


@pytest.mark.parametrize("kind", [Keyring, EncryptingKeyring])
def test_text_that_looks_like_an_encrypted_cell_round_trips(kind):
    (secrets := Secrets()).add(SECRET)
    vault = kind(os.urandom(128), secrets)
    cell = vault.seal(SECRET, "place").decode("latin-1")

    for text in (cell, cell * 50, '\xff["not-a-secret"]\ntext', "\0", ""):
        assert vault.open(vault.seal_long(text, "place"), "place") == text
    assert secrets.found_in("not-a-secret") == set()


def test_only_an_event_with_a_secret_is_copied_and_it_keeps_its_types():
    secrets = Secrets()
    ended = ev.RunEnded(run="a", outcome=Outcome("a", "completed", ["completed"]))
    assert masked(ended, secrets) is ended

    secrets.add("completed")

    assert masked(ended, secrets).outcome == Outcome("a", "completed", ["[redacted]"])
    assert ended.outcome.result == ["completed"]


@pytest.mark.parametrize("key", [None, KEY])
async def test_a_key_that_holds_a_secret_is_found_by_a_process_that_lacks_it(tmp_path, key):
    name = f"tokens/{SECRET}"

    def write(db, value):
        BoardRows(db, "bank").restore([Change([Entry(name, value, 1, None, 0, None, 0)])])
        MemoryRows(db, None).put(name, value)

    def read(db):
        board, memory = BoardRows(db, "bank"), MemoryRows(db, None)
        values = board.get(name).value, memory.get(name)["value"]
        return values, board.keys("tokens/"), memory.keys("tokens/")

    journal = tmp_path / "journal.db"
    for value, secrets in ((1, []), (2, [SECRET])):
        async with Runtime(journal=journal, secrets=secrets) as runtime:
            await config_of(runtime).store.change(partial(write, value=value))
    assert b"hunter" not in journal.read_bytes()
    if key:
        rekey(journal, None, key)

    async with Runtime(journal=journal, journal_key=key) as runtime:
        assert await config_of(runtime).store.read(read) == ((2, 2), [name], [name])


async def test_a_run_whose_secrets_went_with_the_key_can_be_listed_and_purged(tmp_path):
    await write(journal := tmp_path / "journal.db")
    (tmp_path / "journal.db-key").unlink()

    async with Runtime(journal=journal) as runtime:
        assert [info.run for info in await runtime.runs()] == ["a"]
        with pytest.raises(JournalError, match=r"in run a, entry 1 .* needs another key"):
            await runtime.resume("a")
        assert await runtime.purge("a", unfinished=True) == ["a"]
