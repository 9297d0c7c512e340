"""The inbox's tables: answers, cancellations and wake-ups from child runs.

Posting an item locks the run's row, and so does the owner when it suspends the run. So either the
owner sees the item, or the item arrives when the run has no owner.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from covey.journal import signed
from covey.journal.connection import Db
from covey.journal.errors import DAMAGE, Damaged
from covey.journal.keyring import Cell
from covey.journal.listing import row_of
from covey.types import events as ev
from covey.types.errors import NotFound, Taken
from covey.types.evaluation import EVALUATION
from covey.types.outcome import EXPIRED, FINAL, Answer, Approval, WaitKind
from covey.types.values import decode, encode

BY_PARENT = "the step that it stands for was cancelled"
"""The stored value of `runs.cancel` for a child run whose parent no longer waits for it."""
FOR_ERASURE = "its user is being forgotten"
"""The stored value of `runs.cancel` for a run that is about to be erased, and is not undone."""
# The `number` of each run that has inbox items, at the time `?1`. Workers ask every second, so each
# branch has an index, and no idle waiting run is scanned.
RUNS_WITH_ITEMS = """(
    SELECT run AS number FROM approvals WHERE open = 1 AND answer IS NOT NULL
    UNION ALL SELECT run FROM approvals WHERE open = 1 AND expires_at <= ?1
    UNION ALL SELECT number FROM runs WHERE nudged = 1 AND status = 'waiting'
    UNION ALL SELECT number FROM runs WHERE cancel IS NOT NULL
) AS items"""
# With `|| ''`, the database cannot choose to scan all waiting runs by the index of statuses.
CAN_CONTINUE = f"status || '' = 'waiting' AND number IN (SELECT number FROM {RUNS_WITH_ITEMS})"
"""An SQL condition on `runs`: the run is suspended, and has something to act on."""
# An SQL condition on a row of `approvals`. Its one parameter is the current time.
UNANSWERED = "open = 1 AND answer IS NULL AND coalesce(expires_at > ?, TRUE)"
# An evaluation answers or withdraws its trials' approvals, if need be after its resume.
_OF_A_TRIAL = """SELECT 1 FROM runs AS trial JOIN runs AS above ON above.id = trial.parent
    WHERE trial.number = approvals.run AND above.agent = ?"""
_CLOSING = (ev.ApprovalAnswered, ev.ApprovalWithdrawn, ev.WaitEnded, ev.WaitWithdrawn)
_RUN_TREE = """WITH RECURSIVE family (id, number) AS (
    SELECT id, number FROM runs WHERE number = {}
    UNION ALL SELECT runs.id, runs.number FROM family JOIN runs ON parent = family.id
    WHERE status IN ('running', 'waiting', 'interrupted')
)"""


@dataclass(slots=True)
class InboxItems:
    """The answers, steering messages and cancellation that a run's owner has yet to read."""

    answers: dict[str, Answer] = field(default_factory=dict)
    steering: dict[str, Answer] = field(default_factory=dict)
    cancel: str | None = None
    damage: Damaged | None = None
    """Set if an answer does not verify. The run must stop."""


@dataclass(frozen=True, slots=True)
class WaitRow:
    """Where a wait's event is, and what has become of it."""

    run: str
    number: int
    seq: int
    is_open: bool
    expires_at: float | None
    answer: Answer | None
    """Also None if the answer is damaged, so that the question can be answered again."""
    question_signature: bytes | None
    kind: WaitKind


def question_signature(db: Db, approval: Approval) -> bytes:
    """Lets one question be checked without the entries before it."""
    return signed.tag(db.keyring, "questions", approval.id, encode(approval).decode())


def index(db: Db, number: int, events: Iterable[ev.Event]) -> None:
    for event in events:
        if type(event) is ev.ApprovalAsked:
            approval, signature = event.approval, question_signature(db, event.approval)
            db.execute(
                "INSERT INTO approvals (id, run, seq, open, expires_at, question_signature)"
                " VALUES (?1, ?2, ?3, 1, ?4, ?5) ON CONFLICT (id) DO UPDATE"
                " SET seq = ?3, open = 1, expires_at = ?4, question_signature = ?5",
                (approval.id, number, event.seq, approval.expires_at, signature),
            )
        elif type(event) is ev.WaitStarted:
            db.execute(
                "INSERT INTO approvals (id, run, seq, open, expires_at, kind)"
                " VALUES (?, ?, ?, 1, ?, ?)",
                (event.wait.id, number, event.seq, event.wait.until, event.wait.kind),
            )
        elif isinstance(event, _CLOSING):
            db.execute("UPDATE approvals SET open = 0 WHERE id = ?", (event.id,))


def unknown_approval(id: str) -> NotFound:
    return NotFound(f'unknown approval "{id}". List the open ones with: covey approvals')


def asked(db: Db, id: str) -> WaitRow:
    found = db.execute(
        "SELECT runs.id, number, approvals.seq, open, expires_at, question_signature,"
        " kind, answer, signature FROM approvals JOIN runs ON run = number WHERE approvals.id = ?",
        (id,),
    ).fetchone()
    if found is None:
        raise unknown_approval(id)
    run, number, seq, is_open, expires_at, question, kind, answer, signature = found
    given = None
    with suppress(Damaged):
        given = None if answer is None else _answer(db, run, id, answer, signature)
    return WaitRow(run, number, seq, bool(is_open), expires_at, given, question, kind)


def _answer(db: Db, run: str, id: str, cell: Cell, signature: bytes | None) -> Answer:
    try:
        return Answer(**decode(signed.verified(db.keyring, "approvals", id, cell, signature)))
    except DAMAGE as error:
        raise Damaged(
            f"the journal is damaged: in run {run}, the answer to {id} was changed ({error}). "
            f"Answer again with `covey approve {id}` or `covey reject {id}`."
        ) from error


def post(db: Db, id: str, answer: Answer) -> Answer:
    row_of(db, asked(db, id).run, "number", lock=True)
    question = asked(db, id)
    if question.answer:
        return question.answer
    if not question.is_open:
        raise Taken(f"approval {id} was withdrawn: its step or its run has ended")
    late = question.expires_at is not None and question.expires_at <= db.clock.now()
    given = EXPIRED if late else answer
    write_answer(db, id, given, (question.expires_at or 0) if given.expired else db.clock.now())
    return given


def write_answer(db: Db, id: str, answer: Answer, at: float) -> None:
    """The run's row must be locked. The owner gets its answers in the order of `at`."""
    cells = signed.seal(db.keyring, "approvals", id, encode(answer).decode())
    query = "UPDATE approvals SET answer = ?, signature = ?, answered_at = ? WHERE id = ?"
    db.execute(query, (*cells, at, id))


def post_cancel(db: Db, run: str, reason: str) -> None:
    """Cancel a run and its unfinished descendants, so that none continues if the caller dies."""
    if row_of(db, run, "status", lock=True)[0] not in FINAL:
        query = "UPDATE runs SET cancel = coalesce(cancel, ?) WHERE id = ?"
        db.execute(query, (db.keyring.seal(reason, run), run))
    query = "SELECT id FROM runs WHERE parent = ? AND status IN ('running','waiting','interrupted')"
    for (child,) in db.execute(query, (run,)).fetchall():
        post_cancel(db, child, reason)


def is_wanted(db: Db, child: str) -> bool:
    """False if the child's parent has a pending cancellation too."""
    query = "SELECT cancel FROM runs WHERE id = (SELECT parent FROM runs WHERE id = ?)"
    return db.execute(query, (child,)).fetchall() == [(None,)]


def has_answers(db: Db, number: int) -> bool:
    query = "SELECT 1 FROM approvals WHERE run = ? AND open = 1 AND answer IS NOT NULL LIMIT 1"
    return bool(db.execute(query, (number,)).fetchall())


def has_unread(db: Db, number: int) -> bool:
    """Expiry does not count, since the waker handles it once the run is suspended."""
    query = "SELECT 1 FROM runs WHERE number = ? AND (nudged = 1 OR cancel IS NOT NULL)"
    return has_answers(db, number) or bool(db.execute(query, (number,)).fetchall())


def can_continue(db: Db, number: int) -> bool:
    """`CAN_CONTINUE` for one waiting run, without a look at the others."""
    query = "SELECT 1 FROM approvals WHERE run = ? AND open = 1 AND expires_at <= ? LIMIT 1"
    return has_unread(db, number) or bool(db.execute(query, (number, db.clock.now())).fetchall())


def next_deadline(db: Db, after: float) -> float | None:
    query = "SELECT min(expires_at) FROM approvals WHERE open = 1 AND expires_at > ?"
    deadline: float | None = db.execute(query, (after,)).fetchone()[0]
    return deadline


def unanswered(db: Db, run: str | None) -> list[str]:
    """The ids of approvals that wait for a person. A run's list includes its descendants'."""
    query = (
        f"SELECT id FROM approvals WHERE {UNANSWERED} AND kind = 'approval'"
        f" AND NOT EXISTS ({_OF_A_TRIAL})"
    )
    if run is not None:
        tree = _RUN_TREE.format(row_of(db, run, "number")[0])
        query = f"{tree} {query} AND run IN (SELECT number FROM family)"
    query += " ORDER BY run, seq"
    values = (db.clock.now(), db.keyring.seal_name(EVALUATION))
    return [id for (id,) in db.execute(query, values).fetchall()]


def count_unanswered(db: Db, ids: Iterable[str]) -> int:
    query = f"SELECT count(*) FROM approvals WHERE {UNANSWERED} AND id {db.among}"
    return int(db.execute(query, (db.clock.now(), encode(list(ids)).decode())).fetchone()[0])


def only_runs(db: Db, column: str, numbers: Sequence[int] | None) -> tuple[str, list[str]]:
    """The start of an SQL condition, and its parameters. None stands for all runs."""
    if numbers is None:
        return "", []
    return f"{column} {db.among_numbers} AND ", [encode(numbers).decode()]


def items_by_owner(db: Db, numbers: Sequence[int] | None) -> dict[str, InboxItems]:
    which, values = only_runs(db, "number", numbers)
    by_owner: dict[str, InboxItems] = {}
    answers = db.execute(
        "SELECT owner, runs.id, approvals.id, answer, signature"
        " FROM approvals JOIN runs ON run = number"
        f" WHERE {which}open = 1 AND answer IS NOT NULL AND owner IS NOT NULL"
        " ORDER BY coalesce(answered_at, 0), approvals.seq",
        values,
    )
    for owner, run, id, answer, signature in answers.fetchall():
        own = by_owner.setdefault(owner, InboxItems())
        try:
            own.answers[id] = _answer(db, run, id, answer, signature)
        except Damaged as damage:  # Not raised, since the other runs need their inbox items.
            own.damage = damage
    query = f"SELECT owner, id, cancel FROM runs WHERE {which}cancel IS NOT NULL"
    for owner, run, reason in db.execute(f"{query} AND owner IS NOT NULL", values).fetchall():
        own = by_owner.setdefault(owner, InboxItems())
        own.cancel = "the run was cancelled"
        with suppress(*DAMAGE):
            own.cancel = db.keyring.open(reason, run)
    return by_owner
