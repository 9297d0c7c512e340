"""The signals that were sent to runs. A signal becomes the answer of one wait of its name.

A signal and a wait are paired in the transaction that adds the later of the two, with the row of
the signal's run locked. A used signal is kept, so that its id is recognised if it comes again.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from covey.journal import inbox, signed
from covey.journal.connection import Db
from covey.journal.errors import DAMAGE
from covey.journal.keyring import Cell
from covey.journal.listing import listed_name, row_of
from covey.types import events as ev
from covey.types.conversation import ANSWER, STEER
from covey.types.errors import NotFound, Taken
from covey.types.outcome import FINAL, Answer
from covey.types.values import decode, digest, encode

_ID_BYTES = 16


def is_known(db: Db, run: str, name: str, id: str) -> bool:
    query = "SELECT 1 FROM signals WHERE run = ? AND id = ?"
    return bool(db.execute(query, (row_of(db, run, "number")[0], _key(name, id))).fetchall())


def ended_error(run: str, status: str) -> Taken:
    return Taken(f"run {run} has ended for good ({status}), so it takes no signal")


def post(db: Db, run: str, name: str, signal: Answer) -> str | None:
    """Add a signal, unless its id, which is its `note`, is known. Returns the wait that has it."""
    number, status = row_of(db, run, "number, status", lock=True)
    key, sealed_name = _key(name, signal.note), db.keyring.seal_name(name)
    if not is_known(db, run, name, signal.note):
        if status in FINAL:
            raise ended_error(run, status)
        content = encode({"name": name, "answer": signal}).decode()
        cells = signed.seal(db.keyring, "signals", f"{number}/{key}", content)
        query = "SELECT coalesce(max(position), 0) + 1 FROM signals WHERE run = ?"
        (position,) = db.execute(query, (number,)).fetchone()
        db.execute(
            "INSERT INTO signals (run, id, position, name, sent_at, content, signature)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (number, key, position, sealed_name, db.clock.now(), *cells),
        )
        db.execute("UPDATE runs SET signalled = 1 WHERE number = ? AND signalled = 0", (number,))
        _pair_all(db, number, sealed_name)
    query = "SELECT wait FROM signals WHERE run = ? AND id = ?"
    wait: str | None = db.execute(query, (number, key)).fetchone()[0]
    return wait


def post_answer(db: Db, run: str, message: Answer, question: str | None) -> str | None:
    """Like `post`, but only for the oldest open question, which must be `question` if given."""
    (number,) = row_of(db, run, "number", lock=True)
    oldest = next_wait(db, number, db.keyring.seal_name(ANSWER))
    is_awaited = oldest and question in (None, oldest)
    return (
        post(db, run, ANSWER, message)
        if is_awaited or is_known(db, run, ANSWER, message.note)
        else None
    )


def run_to_answer(db: Db, session: str, user: str | None, id: str) -> str | None:
    """The conversation's run that has this message already, or else its latest one that asks."""
    keyring = db.keyring
    if db.execute("SELECT 1 FROM runs WHERE id = ?", (id,)).fetchall():  # It began a turn.
        return None
    whose = "user IS NULL" if user is None else "user = ?"
    names = [keyring.seal_name(each) for each in (session, user) if each is not None]
    turns = f"SELECT id FROM runs WHERE session = ? AND {whose}"
    has_it = "number IN (SELECT run FROM signals WHERE signals.id = ?)"
    asks = (
        "status != 'completed' AND status != 'failed' AND EXISTS (SELECT 1 FROM approvals"
        f" WHERE root_run = number AND name = ? AND {inbox.UNANSWERED})"
    )
    for condition, values in (
        (has_it, [_key(ANSWER, id)]),
        (asks, [keyring.seal_name(ANSWER), db.clock.now()]),
    ):
        query = f"{turns} AND {condition} ORDER BY number DESC LIMIT 1"
        if found := db.execute(query, (*names, *values)).fetchone():
            return str(found[0])
    return None


def unread_steering(db: Db, numbers: Sequence[int] | None) -> dict[str, dict[str, Answer]]:
    """The steering messages of these runs or of all owned runs, by lease token and then by id."""
    which, values = inbox.only_runs(db, "run", numbers)
    rows = db.execute(
        "SELECT owner, number, signals.id, content, signature FROM signals CROSS JOIN runs"
        f" WHERE {which}run = number AND name = ? AND wait IS NULL AND owner IS NOT NULL"
        " ORDER BY position",
        (*values, db.keyring.seal_name(STEER)),
    )
    found: dict[str, dict[str, Answer]] = {}
    for owner, run, key, cell, signature in rows.fetchall():
        if message := _verified(db, run, key, cell, signature, STEER):
            found.setdefault(owner, {})[message.note] = message
    return found


def is_unread(db: Db, run: str, id: str) -> bool:
    """Whether a run is being executed, and has yet to record this steering message."""
    number, owner = row_of(db, run, "number, owner")
    return id in unread_steering(db, [number]).get(owner, ())


def next_wait(db: Db, number: int, name: Cell | None) -> str | None:
    """The id of the wait that the run's next signal of this sealed name would go to."""
    query = f"SELECT id FROM approvals WHERE root_run = ? AND name = ? AND {inbox.UNANSWERED}"
    found = db.execute(f"{query} ORDER BY run, seq LIMIT 1", (number, name, db.clock.now()))
    return next((id for (id,) in found.fetchall()), None)


def index(db: Db, events: Iterable[ev.Event]) -> None:
    """Call this after `inbox.index`."""
    for event in events:
        if type(event) is ev.WaitStarted and event.wait.kind in ("signal", "question"):
            with suppress(NotFound):  # The root run has been erased.
                (number,) = row_of(db, event.root_run or event.run, "number", lock=True)
                wait = event.wait
                name, id = db.keyring.seal_name(ANSWER if wait.question else wait.name), wait.id
                query = "UPDATE approvals SET root_run = ?, name = ? WHERE id = ?"
                db.execute(query, (number, name, id))
                _pair(db, number, name, id)
        elif type(event) is ev.Steered:
            query = "UPDATE signals SET wait = '' WHERE run = ? AND id = ?"
            db.execute(query, (row_of(db, event.run, "number")[0], _key(STEER, event.id)))
        elif type(event) is ev.WaitWithdrawn:
            # An answer is for its own question, and must not go to the next.
            query = (
                "UPDATE signals SET wait = NULL WHERE wait = ? AND name != ? RETURNING run, name"
            )
            for number, name in db.execute(
                query, (event.id, db.keyring.seal_name(ANSWER))
            ).fetchall():
                db.execute(f"SELECT 1 FROM runs WHERE number = ?{db.for_update}", (number,))
                _pair_all(db, number, name)


def _pair_all(db: Db, number: int, name: Cell | None) -> None:
    while (wait := next_wait(db, number, name)) and _pair(db, number, name, wait):
        pass


def _pair(db: Db, number: int, name: Cell | None, wait: str) -> bool:
    """Give a wait the oldest unused signal. Returns False if there is none."""
    query = (
        "SELECT id, sent_at, content, signature FROM signals"
        " WHERE run = ? AND name = ? AND wait IS NULL ORDER BY position LIMIT 1"
    )
    if (found := db.execute(query, (number, name)).fetchone()) is None:
        return False
    key, sent_at, cell, signature = found
    row_of(db, inbox.asked(db, wait).run, "number", lock=True)
    if (row := inbox.asked(db, wait)).answer or not row.is_open:  # A child run was quicker.
        return True
    db.execute("UPDATE signals SET wait = ? WHERE run = ? AND id = ?", (wait, number, key))
    if signal := _verified(db, number, key, cell, signature, listed_name(db, name)):
        inbox.write_answer(db, wait, signal, sent_at)
    else:  # An answer without a signature, which stops the run as any damaged answer does.
        db.execute("UPDATE approvals SET answer = ? WHERE id = ?", (cell, wait))
    return True


def _verified(
    db: Db, number: int, key: str, cell: Cell, signature: bytes | None, name: str | None
) -> Answer | None:
    with suppress(*DAMAGE):
        content = decode(signed.verified(db.keyring, "signals", f"{number}/{key}", cell, signature))
        return Answer(**content["answer"]) if content["name"] == name else None
    return None


def _key(name: str, id: str) -> str:
    return digest([name, id], _ID_BYTES)
