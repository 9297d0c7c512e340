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
    """Record a verdict once. A step is checked again on a resume and after a correction."""
    facts = {name: fact for name, fact in facts.items() if fact is not None}
    risk = facts.get("risk") or _recorded_risk(frame)
    decision = {"verdict": verdict, "rule": rule, "risk": risk, **facts}
    for count in itertools.count(1):
        name = "policy" if count == 1 else f"policy#{count}"
        if name not in (frame.state.notes or ()):
            frame.note(name, decision)
            return
        if frame.note(name, decision) == plain(decision):
            return


def _recorded_risk(frame: Frame) -> Json:
    """The policy decides first and rates the risk. Later guards repeat its latest rating."""
    notes = reversed((frame.state.notes or {}).items())
    return next((data["risk"] for name, data in notes if name.partition("#")[0] == "policy"), None)


def refuse(frame: Frame, refusal: Refusal, **facts: Json) -> NoReturn:
    """Record the refusal and raise it. The frame keeps it, so that no hook can swallow it."""
    if frame.refusal is not refusal:
        note(frame, "deny", refusal.rule, **facts)
        frame.refusal = refusal
    raise refusal
