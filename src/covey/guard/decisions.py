"""Writes the guards' decisions into the journal, for the audit trail."""

import itertools
from typing import NoReturn

from covey.execution.frame import Frame
from covey.guard.rules import Verdict
from covey.types.errors import Rejected
from covey.types.values import Json, plain


class Refusal(Rejected):
    """`rule` is the rule's text, or the name of the guard that refused."""

    def __init__(self, message: str, rule: str) -> None:
        super().__init__(message)
        self.rule = rule


def note(frame: Frame, verdict: Verdict, rule: str, **facts: Json) -> None:
    """A step is judged again on a resume and when its arguments are edited. Keep each verdict."""
    facts = {name: fact for name, fact in facts.items() if fact is not None}
    decision = {"verdict": verdict, "rule": rule, "risk": frame.risk, **facts}
    for count in itertools.count(1):
        name = "policy" if count == 1 else f"policy#{count}"
        if name not in (frame.state.notes or ()):
            frame.note(name, decision)
            return
        if frame.note(name, decision) == plain(decision):
            return


def refuse(frame: Frame, refusal: Refusal, **facts: Json) -> NoReturn:
    """No hook can undo this."""
    if frame.refusal is not refusal:
        note(frame, "deny", refusal.rule, **facts)
        frame.refusal = refusal
    raise refusal
