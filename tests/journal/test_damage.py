"""No run acts on a part of the journal that was changed."""

import asyncio
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import covey
from covey.journal.schema import MIGRATIONS
from covey.journal.verifying import verifiers
from covey.runtime.checks.doctor import examine
from covey.testing import ScriptedModel
from tests.server.support import serving
from tests.support import until
from tests.support.servers import sql

pytestmark = pytest.mark.both_stores

paid = []


@pytest.fixture(autouse=True)
def _nothing_paid():
    paid.clear()


@covey.tool(approval=True)
def pay(cents: int) -> int:
    paid.append(cents)
    return cents


@covey.agent
async def clerk(task, ctx):
    await ctx.step("terms", lambda: "pay within 30 days. " * 15)
    cents = await ctx.step("quote", lambda: 12345)
    return await ctx.call_tool(pay, {"cents": cents})


echo = covey.agent(lambda task: task.input, name="echo")


def change(table, column, where="TRUE", old="12345", new="92345"):
    return f"UPDATE {table} SET {column} = replace({column}, '{old}', '{new}') WHERE {where}"


QUOTE = change("events", "data", "run = 1 AND type = 'StepCompleted'")
DAMAGE = {
    "result": QUOTE,
    "question": change("events", "data", "run = 1 AND type = 'ApprovalAsked'"),
    "long text": change("texts", "body", old="30", new="90"),
    "end": "DELETE FROM events WHERE run = 1 AND type = 'RunEnded'",
    "status": "UPDATE runs SET status = 'completed' WHERE number = 1",
    "user": "UPDATE runs SET \"user\" = 'other' WHERE number = 1",
}


@pytest.mark.parametrize("how", DAMAGE)
async def test_a_damaged_run_is_refused_and_its_approval_is_not_spent(runtime, journal, how):
    made = runtime(clerk)
    (asked,) = (await made.run(clerk, id="a")).approvals
    sql(journal, DAMAGE[how])
    entries = sql(journal, "SELECT count(*) FROM events")

    for act in (
        lambda: made.approve(asked.id),
        lambda: made.resume("a"),
        lambda: made.run(clerk, id="a"),
        lambda: made.fork("a", "pay"),
        lambda: made.replay("a"),
    ):
        with pytest.raises(covey.JournalError, match=r"in run a, .* covey purge a --unfinished"):
            await act()

    assert (paid, sql(journal, "SELECT count(*) FROM events")) == ([], entries)
    assert [each.id for each in await made.approvals()] == [asked.id]
    assert await made.purge("a", unfinished=True) == ["a"]


async def test_a_damaged_run_is_shown_and_goes_on_once_it_is_restored(runtime, journal):
    made = runtime(clerk)
    (asked,) = (await made.run(clerk, id="a")).approvals
    sql(journal, QUOTE)
    with pytest.raises(covey.JournalError, match=r"entry \d+ was changed"):
        await made.approve(asked.id)
    assert "92345" in repr(await made.events("a"))

    sql(journal, change("events", "data", old="92345", new="12345"))

    assert ((await made.approve(asked.id)).status, paid) == ("completed", [12345])


async def test_a_cancelled_run_is_not_revived_by_its_row_in_the_list(runtime, journal):
    made = runtime(clerk)
    await made.run(clerk, id="a")
    await made.cancel("a")
    sql(journal, "UPDATE runs SET status = 'waiting'")

    with pytest.raises(covey.JournalError, match="the status in the list of runs was changed"):
        await runtime(clerk, yes=True).resume("a")
    assert paid == []


async def test_a_changed_outcome_is_not_returned_for_a_run_or_a_row(runtime, journal):
    made = runtime(echo)
    await made.run(echo, input=12345, id="a")
    await made.batch(echo, [{"cents": 12345}], id="b")
    sql(journal, change("events", "data", "type = 'RunEnded' AND run != 2"))

    with pytest.raises(covey.JournalError, match=r"in run a, entry \d+ was changed"):
        await made.run(echo, input=12345, id="a")
    with pytest.raises(covey.JournalError, match="in run b:"):
        await made.batch(echo, [{"cents": 12345}], id="b")
    with pytest.raises(covey.JournalError, match="in run b:"):
        await anext(made.results("b"))


async def test_a_row_of_a_damaged_batch_fails_once(runtime, journal):
    made = runtime(clerk)
    (asked,) = (await made.batch(clerk, ["one"], id="b")).approvals
    sql(journal, "UPDATE events SET at = 1 WHERE run = 1 AND seq = 1")

    outcome = await made.approve(asked.id)

    assert (outcome.error.kind, paid) == ("journal", [])
    assert await made.recover() == []


async def test_a_changed_block_of_a_conversation_reaches_no_model(runtime, journal, monkeypatch):
    monkeypatch.setattr("covey.journal.keyring._COMPRESSED_LENGTHS", ())
    model = ScriptedModel(lambda request: "Noted.")
    made = runtime(covey.ModelAgent("talker"), model=model)
    for _ in range(9):
        await made.run("talker", "I owe 12345.", session="s")
    sql(journal, change("texts", "body"))

    # This runtime still has the messages as they were when it checked them.
    await made.run("talker", "I owe 12345.", session="s")
    assert [each.text for each in model.requests[-1].messages[::2]] == ["I owe 12345."] * 10

    other = runtime(covey.ModelAgent("talker"), model=model)
    outcome = await other.run("talker", "How much?", session="s")

    assert (outcome.error.kind, len(model.requests)) == ("journal", 10)


async def test_a_damaged_text_does_not_spoil_the_next_run_that_has_it(runtime, journal):
    made = runtime(clerk)
    await made.run(clerk)
    sql(journal, DAMAGE["long text"])

    (asked,) = (await made.run(clerk)).approvals

    assert (await made.approve(asked.id)).result == 12345


@pytest.mark.parametrize(
    ("old", "new"), [("12345", "92345"), ('"approved":true', '"approved":false'), ("{", "")]
)
async def test_a_changed_answer_is_refused_and_can_be_given_again(runtime, journal, old, new):
    made = runtime(clerk)
    (asked,) = (await made.run(clerk, id="a")).approvals
    await made.approve(asked.id, arguments={"cents": 12345}, resume=False)
    sql(journal, change("approvals", "answer", old=old, new=new))

    with pytest.raises(covey.JournalError, match=f"in run a, the answer to {asked.id} was changed"):
        await made.resume("a")

    assert paid == []
    assert (await made.approve(asked.id, arguments={"cents": 5})).result == 5


async def test_a_live_run_checks_its_question_and_stops_at_a_forged_answer(runtime, journal):
    asking = asyncio.Event()

    async def never_answers(approval):
        asking.set()
        await asyncio.Event().wait()

    made = runtime(clerk, on_approval=never_answers)
    running = await made.start(clerk, id="a")
    await asking.wait()
    (asked,) = await made.approvals()

    sql(journal, DAMAGE["question"])
    with pytest.raises(covey.JournalError, match="in run a, entry"):
        await made.approve(asked.id)
    sql(journal, "UPDATE approvals SET answer = '{\"approved\": true}'")

    assert ((await running).error.kind, paid) == ("journal", [])


async def test_many_answers_to_one_run_verify_it_once(runtime, monkeypatch):
    async def asker(task, ctx):
        await asyncio.gather(*(ctx.approve(f"Question {number}?") for number in range(10)))

    made, verified = runtime(), []
    waiting = await made.run(asker, id="a")
    monkeypatch.setattr(
        "covey.journal.reading.verifiers", lambda *given: verified.append(1) or verifiers(*given)
    )

    for asked in waiting.approvals:
        await made.approve(asked.id, resume=False)

    assert (len(waiting.approvals), len(verified)) == (10, 1)


async def answered_runs(made):
    for run in "ab":
        (asked,) = (await made.run(clerk, id=run)).approvals
        await made.approve(asked.id, resume=False)


async def test_recover_goes_on_with_the_other_runs(runtime, journal, caplog):
    await answered_runs(made := runtime(clerk))
    sql(journal, QUOTE)

    assert [outcome.run for outcome in await made.recover()] == ["b"]
    assert paid == [12345]
    assert "run a was not recovered" in caplog.text


@pytest.mark.sqlite_only
@pytest.mark.parametrize("how", ["result", "end"])
async def test_a_server_tries_a_damaged_run_once(runtime, journal, caplog, monkeypatch, how):
    monkeypatch.setattr("covey.runtime.waker.WATCH_SECONDS", 0.01)
    await answered_runs(made := runtime(clerk))
    (asked,) = (await made.run(clerk, id="c")).approvals
    sql(journal, DAMAGE[how], "UPDATE runs SET served = 1")

    async with serving(runtime(clerk)):
        await until(lambda: len(paid) == 1)
        await made.approve(asked.id, resume=False)  # For a later round to find.
        await until(lambda: len(paid) == 2)

    assert caplog.text.count("run a was not recovered") == 1


async def test_a_changed_board_entry_or_memory_stops_the_run_that_reads_it(runtime, journal):
    async def reader(task, ctx):
        state = ctx.memory if task.prompt == "memory" else ctx.blackboard.shared("bank")
        try:
            return await state.get("cents")
        except Exception:
            return "caught"

    made = runtime()
    board, memory = made.blackboard("bank"), made.memory()
    await board.write("cents", 12345)
    await memory.put("cents", 12345)
    sql(journal, change("board_entries", "entry"), change("memories", "value"))

    for prompt, state, write in (("board", board, board.write), ("memory", memory, memory.put)):
        failed = await made.run(reader, prompt)
        assert (failed.error.kind, '"cents"' in failed.error.message) == ("journal", True)
        await state.delete("cents")
        await write("cents", 5)
        assert (await made.resume(failed.run)).result == 5


async def test_a_changed_receipt_is_refused(runtime, journal):
    from covey.journal.writer import batch_of
    from covey.runtime.runtime import config_of
    from covey.types import events as ev

    store = config_of(runtime()).store
    started = ev.RunStarted(run="a", seq=1, agent="clerk", task={}, terms=ev.Terms())
    lease = await store.create(batch_of([started]))
    assert await store.once(lease, 1, "step", lambda db: 12345) == 12345
    assert await store.once(lease, 1, "step", lambda db: 0) == 12345
    sql(journal, change("receipts", "result"))

    with pytest.raises(covey.JournalError, match="in run a, the receipt step was changed"):
        await store.once(lease, 1, "step", lambda db: 0)
    store.release(lease)


async def with_shared_state(made):
    await answered_runs(made)
    await made.blackboard("bank").write("cents", 12345)
    await made.memory().put("cents", 12345)
    await made.aclose()


async def assert_goes_on(made):
    assert await made.blackboard("bank").get("cents") == 12345
    assert await made.memory().get("cents") == 12345
    assert [outcome.result for outcome in await made.recover()] == [12345, 12345]


@pytest.mark.parametrize("key", [None, "a long enough passphrase"])
async def test_pending_answers_and_shared_state_of_format_2_are_signed(runtime, journal, key):
    await with_shared_state(runtime(clerk, journal_key=key))
    tables = ("approvals", "receipts", "board_entries", "memories")
    is_postgres = "?schema=" in str(journal)
    sql(
        journal,
        *(f"ALTER TABLE {table} DROP COLUMN signature" for table in tables),
        "ALTER TABLE approvals DROP COLUMN question_signature",
        "ALTER TABLE runs DROP COLUMN damaged",
        *(f"DROP INDEX runs_{each}" for each in ("by_source", "by_ticket", "open_in_session")),
        *(f"ALTER TABLE runs DROP COLUMN {each}" for each in ("forked_from", "signalled")),
        "DROP INDEX approvals_for_signals",
        "DROP INDEX approvals_open",
        "CREATE INDEX approvals_open ON approvals (run, seq) WHERE open = 1",
        *(
            f"ALTER TABLE approvals DROP COLUMN {c}"
            for c in ("kind", "answered_at", "name", "root_run")
        ),
        "ALTER TABLE memories DROP COLUMN taint",
        *(f"DROP TABLE {each}" for each in re.findall(r"CREATE TABLE (\w+)", str(MIGRATIONS[2:]))),
        "UPDATE covey_journal SET format = 2" if is_postgres else "PRAGMA user_version = 2",
    )

    await assert_goes_on(runtime(clerk, journal_key=key))


async def journal_finding(folder):
    return next(each for each in await examine(folder) if each.subject == "journal")


async def test_doctor_finds_one_changed_byte(tmp_path):
    path = tmp_path / ".covey/journal.db"
    await with_shared_state(runtime_at(path))
    assert (await journal_finding(tmp_path)).state == "ok"

    data = path.read_bytes().replace(b'{"value":12345}', b'{"value":92345}', 1)
    path.write_bytes(data.replace(b'"key":"cents","value":1', b'"key":"cents","value":9'))

    finding = await journal_finding(tmp_path)
    assert finding.state == "problem"
    assert re.search(r"in run [ab], entry \d+ was changed", finding.detail)
    assert "board_entries, bank/cents was changed" in finding.detail


def runtime_at(path, **settings):
    return covey.Runtime([clerk, echo], journal=path, **settings)


async def test_after_a_lost_key_runs_go_on_and_later_damage_is_still_found(tmp_path):
    path = tmp_path / ".covey/journal.db"
    await with_shared_state(runtime_at(path))
    path.with_name("journal.db-key").unlink()
    assert "journal.db-key is missing" in (await journal_finding(tmp_path)).detail

    async with runtime_at(path) as made:
        await assert_goes_on(made)
        assert "2 runs cannot be verified" in (await journal_finding(tmp_path)).detail
        sql(path, QUOTE)
        with pytest.raises(covey.JournalError, match="was changed after the key was replaced"):
            await made.resume("a")


async def test_a_lost_key_that_is_put_back_fits_again(tmp_path):
    await with_shared_state(runtime_at(path := tmp_path / "journal.db"))
    shutil.move(tmp_path / "journal.db-key", tmp_path / "mislaid")
    async with runtime_at(path) as made:
        await made.run(echo)

    shutil.move(tmp_path / "mislaid", tmp_path / "journal.db-key")

    async with runtime_at(path) as made:
        await assert_goes_on(made)
        assert (await made.verify("a")).problem is None


@pytest.mark.parametrize("key", [None, "a long enough passphrase"])
@pytest.mark.parametrize("left", ["nothing", "one byte", "all but the log"])
async def test_an_emptied_journal_is_refused_and_left_as_it_is(tmp_path, left, key):
    async with runtime_at(tmp_path / "live/journal.db", journal_key=key) as made:
        await made.run(echo)
        shutil.copytree(tmp_path / "live", folder := tmp_path / "copy")
    path = folder / "journal.db"
    if left == "all but the log":
        (folder / "journal.db-wal").unlink()
        (folder / "journal.db-shm").unlink()
    else:
        path.write_bytes(b"S" * (left == "one byte"))
    before = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    async with runtime_at(path, journal_key=key) as made:
        with pytest.raises(covey.JournalError, match="is empty, but the files beside it"):
            await made.run(echo)

    assert {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()} == before


def test_many_may_create_a_journal_at_once_also_after_it_was_deleted(tmp_path):
    def run(number):
        with runtime_at(tmp_path / "journal.db") as made:
            return made.run_sync(echo, input=number).result

    with ThreadPoolExecutor(6) as pool:
        for _ in range(3):
            assert list(pool.map(run, range(6))) == list(range(6))
            (tmp_path / "journal.db").unlink()
