"""An encrypted journal holds no content in the clear, and opens with its key alone."""

import contextlib
import os
import sqlite3

import pytest

import covey
from covey.testing import ScriptedModel
from tests.support import covey_command, covey_json

KEY, OTHER = "a long enough passphrase", "another long passphrase"
GUARDIAN = {"resources": {"zebra-resource": {}}, "min_score": 0}
STORED_VECTOR = b"ADwAAAAA"


@covey.agent(name="zebra-agent")
async def agent(task, ctx):
    await ctx.call(
        covey.ModelAgent("zebra-model", "zebra instructions " * 20), "zebra", name="zebra"
    )
    await ctx.request_access("zebra-resource", "zebra reasons")
    await ctx.blackboard.write("zebra-key", "zebra value")
    await ctx.blackboard.shared("zebra-board").update("zebra-key", lambda _: "zebra value")
    await ctx.memory.put("zebra-key", "zebra value")
    await ctx.memory.search("zebra")
    ctx.publish(covey.bus.Result(result="zebra", recipient="zebra"))
    answer = await ctx.approve("zebra question", data={"zebra": task.input})
    return answer.note


class Stripes:
    name = "zebra-embedder"

    def __init__(self):
        self.texts = []

    def embed(self, texts):
        self.texts += texts
        return [[1, 0, 0]] * len(texts)


@pytest.fixture
def opened(runtime, tmp_path):
    def make(key, **settings):
        model = ScriptedModel(lambda request: "zebra reply")
        journal = tmp_path / ".covey/journal.db"
        settings = {"embedder": Stripes()} | settings
        return runtime(
            agent, model=model, journal=journal, journal_key=key, guardian=GUARDIAN, **settings
        )

    return make


async def fill(made):
    """Leaves an answer in the inbox."""
    who = {"user": "zebra-user", "session": "zebra-chat", "labels": {"zebra": "zebra"}}
    files = [covey.File("zebra.txt", b"zebra " * 100)]
    waiting = await made.run(agent, "zebra prompt", input="zebra", id="a", files=files, **who)
    await made.approve(waiting.approvals[0].id, by="zebra", note="zebra note", resume=False)
    await made.run(agent, id="b")
    await made.cancel("b", by="zebra")


async def assert_whole(made):
    found = await made.runs(agent="zebra-agent", user="zebra-user", labels={"zebra": "zebra"})
    assert [(info.run, info.session) for info in found] == [("a", "zebra-chat")]
    assert [grant.status for grant in await made.grants("a")] == ["active"]
    for board in ("run:a", "zebra-board"):
        assert [(e.key, e.value) for e in await made.blackboard(board).list("zebra")] == [
            ("zebra-key", "zebra value")
        ]
    (match,) = await made.memory("zebra-user").search("zebra")
    assert (match.key, match.value, match.score) == ("zebra-key", "zebra value", 1)
    assert (await made.resume("a")).result == "zebra note"
    assert len(await made.history("zebra-chat", user="zebra-user")) == 1
    assert [(await made.verify(run)).problem for run in "ab"] == [None, None]


def in_the_clear(folder):
    return any(
        text in path.read_bytes()
        for text in (b"zebra", STORED_VECTOR)
        for path in folder.glob(".covey/journal.db*")
        if path.is_file()
    )


@pytest.mark.parametrize("key", [None, KEY])
async def test_nothing_is_stored_in_the_clear_and_all_of_it_comes_back(opened, tmp_path, key):
    await fill(opened(key))

    assert in_the_clear(tmp_path) == (key is None)
    assert (STORED_VECTOR in (tmp_path / ".covey/journal.db-wal").read_bytes()) == (key is None)
    await assert_whole(opened(key))


@pytest.mark.parametrize(
    ("written", "given", "message"),
    [
        (KEY, OTHER, "the key is wrong for the journal"),
        (KEY, None, "is encrypted. Set COVEY_JOURNAL_KEY"),
        (None, KEY, "was written without a key. Encrypt it with: covey rekey"),
    ],
)
async def test_another_key_gets_a_clear_error_and_changes_nothing(opened, written, given, message):
    await fill(opened(written))

    with pytest.raises(covey.ConfigError, match=message):
        await opened(given).run(agent)
    with pytest.raises(covey.ConfigError, match=message):
        await opened(given).runs()
    assert len(await opened(written).runs()) == 2


async def test_encryption_can_be_required_and_a_short_key_is_refused(opened):
    with pytest.raises(covey.ConfigError, match="is to be encrypted"):
        await opened(None, encrypt=True).run(agent)
    with pytest.raises(covey.ConfigError, match="at least 16 characters"):
        await opened("short").run(agent)

    assert (await opened(KEY, encrypt=True).run(agent)).status == "waiting"


async def test_an_answer_cannot_be_forged_or_copied_to_another_approval(opened, tmp_path):
    made = opened(KEY)
    await fill(made)
    await made.run(agent, id="c")

    for answer in ("'{\"approved\": true}'", "(SELECT answer FROM approvals WHERE run = 1)"):
        with contextlib.closing(sqlite3.connect(tmp_path / ".covey/journal.db")) as db, db:
            db.execute(f"UPDATE approvals SET answer = {answer} WHERE run = 3")
        with pytest.raises(covey.JournalError, match="does not decrypt"):
            await made.resume("c")


async def test_purging_erases_an_encrypted_run_with_its_texts_and_grants(opened, tmp_path):
    await fill(made := opened(KEY))

    assert await made.purge(user="zebra-user", unfinished=True) == ["a"]
    assert (await made.verify("b")).problem is None
    await made.purge("b")

    with contextlib.closing(sqlite3.connect(tmp_path / ".covey/journal.db")) as db:
        assert db.execute("SELECT 1 FROM texts UNION SELECT 1 FROM grants").fetchall() == []


@pytest.mark.slow
async def test_rekey_encrypts_a_journal_and_then_changes_its_key(opened, tmp_path):
    def command(*words, **keys):
        return covey_command(tmp_path, *words, env=os.environ | keys)

    await fill(made := opened(None))
    assert "in use" in command("rekey", COVEY_JOURNAL_KEY=KEY).stderr
    await made.aclose()

    assert command("rekey", COVEY_JOURNAL_KEY=KEY).returncode == 0
    assert not in_the_clear(tmp_path)
    assert not (tmp_path / ".covey/journal.db-key").exists()
    assert "Set COVEY_JOURNAL_OLD_KEY" in command("rekey", COVEY_JOURNAL_KEY=OTHER).stderr
    assert command("rekey", COVEY_JOURNAL_KEY=OTHER, COVEY_JOURNAL_OLD_KEY=KEY).returncode == 0

    assert command("runs", COVEY_JOURNAL_KEY=KEY).returncode == 2
    (tmp_path / ".env").write_text(f"COVEY_JOURNAL_KEY={OTHER}")
    assert len(covey_json(tmp_path, "runs")) == 2
    await assert_whole(opened(OTHER, embedder=(embedder := Stripes())))
    assert embedder.texts == ["zebra"]
