"""A run's events, folded into a tree of steps. Resumes and all reports read this state."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from covey.execution import taint
from covey.execution.step_state import USER_CODE, WRITES_STATE, StepState
from covey.execution.undo import UNDO
from covey.types import events as ev
from covey.types.conversation import HANDOFFS_NOTE, HOOK_RESULT_NOTE, STEERING_NOTE
from covey.types.effects import Effect
from covey.types.outcome import Answer, Approval, Detour, Outcome, Status, Wait
from covey.types.passages import (
    CITATIONS_NOTE,
    READ_KNOWLEDGE,
    SEARCH_KNOWLEDGE,
    Passage,
    passages_in,
    passages_shown,
)
from covey.types.usage import NOTHING, Usage
from covey.types.values import digest

E = TypeVar("E", bound=ev.Event)
T = TypeVar("T")

REOPENINGS_NOTE = "inherited-reopenings"
"""In a fork: how often the original run's resumes had reopened the step."""
_REVISION = re.compile(r"\.(round|revision)-\d+$")


class GrantedApproval(NamedTuple):
    """An approval step's question, its yes, and the sequence number at which it was first given."""

    approval: Approval
    answer: Answer
    seq: int


class RunState:
    """The state of one run.

    The process that executes the run passes `forget=True`, which drops the steps below a completed
    step. They are never asked for again, so a long run's memory stays flat.
    """

    def __init__(self, events: Iterable[ev.Event] = (), *, forget: bool = False) -> None:
        self.top = StepState("")
        self.steps = {"": self.top}
        self.started: ev.RunStarted
        self.terms = ev.Terms()
        self.outcome: Outcome | None = None
        self.has_waited = False
        self.children_to_cancel: list[str] = []
        """Child runs whose steps have ended without them. The journal writer cancels these."""
        self.has_child_runs = False
        self.has_undo = False
        """Some step has said how to undo it."""
        self.approvals: dict[str, Approval] = {}
        """The approvals that are still open."""
        self.waits: dict[str, Wait] = {}
        """All open waits, the approvals among them."""
        self.unread_steering: dict[str, ev.Steered] = {}
        """The steering messages that no model has been given yet, by id."""
        self.steering_ids: set[str] = set()
        """The ids of all steering messages."""
        self.handoffs: dict[str, str] = {}
        """Whom each agent has handed the conversation to, in this turn or an earlier one."""
        self.passages: dict[str, Passage] = {}
        """The passages of documents that the run has retrieved or cited, by id."""
        self.detours: list[Detour] = []
        self.messages: dict[str, ev.Published] = {}
        self.spend: dict[tuple[str, str], Usage] = {}
        """Usage by agent and model."""
        self.unsettled: dict[str, StepState] = {}
        """The steps that failed or were cancelled with an effect whose outcome is unknown."""
        self.has_abandoned_effects = False
        self.inherited_effects: list[Effect] = []
        self._replaced: set[str] = set()
        self.given_approvals: dict[str, GrantedApproval] = {}
        """The approval steps that got a yes, by key."""
        self.stale_approvals: dict[str, GrantedApproval] = {}
        """The approval steps that got a yes before a fork or a redo, and not since."""
        self.changes: dict[str, ev.ChangeFound] = {}
        """The changes that stopped the latest execution with kind `changed`, by step."""
        self.steps_to_keep: set[str] = set()
        self.keeps_all = False
        self.redone: dict[str, int] = {}
        """How often each step was redone."""
        self._before_redo: dict[str, list[tuple[int, StepState]]] = {}
        self._delegations = 0
        self.seq = self._resumed_seq = 0
        self._reserved: dict[StepState, Usage] = {}
        self._forget = forget
        for event in events:
            self.apply(event)

    @property
    def root(self) -> StepState | None:
        """The step of the agent that was run."""
        return next(iter(self.top.children.values()), None)

    @property
    def waiting_parent(self) -> str | None:
        """The parent run to wake when this run resumes, since it may be suspended meanwhile."""
        return self.started.parent if self.started.origin and self.has_waited else None

    def outcome_so_far(self, status: Status, usage: Usage) -> Outcome:
        """For a run whose latest execution has not ended."""
        approvals, waits = [*self.approvals.values()], [*self.waits.values()]
        return Outcome(self.started.run, status, None, None, usage, approvals, waits=waits)

    def cancel_children(self, step: StepState) -> None:
        for each in (step, *step.walk()) if self.has_child_runs else ():
            if each.adopted and each.status == "open":
                self.children_to_cancel.append(each.adopted.child)

    @property
    def held(self) -> Usage:
        """What is reserved. After a crash, it counts against a budget beside the usage."""
        return sum(self._reserved.values(), self.top.lost)

    def step(self, key: str) -> StepState:
        if (step := self.steps.get(key)) is None:
            above, _, name = key.rpartition("/")
            parent = self.step(above)
            step = self.steps[key] = parent.children[name] = StepState(key, parent)
            if self.redone:
                step.generation = parent.generation + self.redone.get(key, 0)
        return step

    def unknown_effects(self) -> list[Effect]:
        """The effects whose outcome is still unknown, under keys that start with their run's id."""
        run = self.started.run
        own = (replace(each, step=f"{run}/{each.step}") for each in self.top.all_effects)
        return [
            each
            for each in (*self.inherited_effects, *own)
            if each.state == "unknown" and not each.superseded and each.on_interrupt != "retry"
        ]

    def step_of(self, event: ev.Event) -> StepState:
        """The step that an event was about, even if the step has been redone since."""
        earlier = (step for seq, step in self._before_redo.get(event.step, ()) if event.seq < seq)
        return next(earlier, None) or self.step(event.step)

    def all_steps(self) -> list[StepState]:
        """All steps, parents first, with the earlier states of steps that were redone."""
        earlier = (step for versions in self._before_redo.values() for _, step in versions)
        return sorted([*self.top.walk(), *earlier], key=lambda step: step.key.count("/"))

    def discard(self, step: StepState) -> None:
        """Forget a step and its descendants."""
        assert step.parent is not None
        del step.parent.children[step.key.rpartition("/")[2]]
        for each in (step, *step.walk()):
            del self.steps[each.key]

    def close(self) -> None:
        """Break the tree's reference cycles, so that its memory is freed at once."""
        for step in self.steps.values():
            step.drop_children()

    def stamped(self, event: E, at: float) -> E:
        """Give `event` this run's id, the next sequence number and the time."""
        event.run, event.seq, event.at = self.started.run, self.seq + 1, at
        return event

    def apply(self, event: ev.Event) -> None:
        self.seq = event.seq
        step = self.step(event.step)
        match event:
            case ev.StepStarted():
                self._start(step, event)
            case ev.StepCompleted() | ev.StepFailed() | ev.StepCancelled():
                self._end(step, event)
            case ev.Reserved() | ev.Spent() | ev.Adopted():
                self._apply_usage(step, event)
            case ev.EffectIntended():
                self._intend(step, event)
            case ev.EffectFailed() | ev.EffectPostponed() | ev.EffectReturned():
                self._settle(step, event)
            case ev.ApprovalAsked() | ev.ApprovalAnswered() | ev.ApprovalWithdrawn():
                self._apply_approval(step, event)
            case ev.Tainted():
                step.taint |= event.taint
            case ev.Noted():
                self._note(step, event)
            case ev.RunStarted():
                self.started, self.terms = event, event.terms
            case ev.RunResumed():
                self._resume(event)
            case ev.RunEnded():
                self.outcome = event.outcome
                self.has_waited |= event.outcome.status == "waiting"
                self.steps_to_keep, self.keeps_all = set(), False
            case _:
                self._apply_uncommon(step, event)

    def _apply_uncommon(self, step: StepState, event: ev.Event) -> None:
        match event:
            case ev.WaitStarted() | ev.WaitEnded() | ev.WaitWithdrawn():
                self._apply_wait(step, event)
            case ev.Steered() | ev.HandedOff():
                self._apply_conversation(step, event)
            case ev.StepChanged():
                step.changed_input = event.input
            case ev.StepRetried():
                step.retries += (event.error,)
                step.causes, step.cleanup_steps = event.causes, event.cleanup_steps
                self._try_again(step)
            case ev.Published():
                self.messages[event.key] = event
            case ev.EffectSuperseded():
                effects = (*self.top.all_effects, *self.inherited_effects)
                for effect in (each for each in effects if each.step == event.earlier):
                    effect.acknowledged = True
                    effect.superseded |= event.same_call
            case ev.ChangeFound():
                self.changes[event.step] = event
            case ev.StepKept():
                step.kept = True
            case ev.StepReset():
                self._reset(step)
            case ev.ApprovalInherited():
                self.stale_approvals[step.key] = GrantedApproval(
                    event.approval, event.answer, event.seq
                )
                _mark_interaction(step)
            case ev.EffectsInherited():
                self.inherited_effects = [replace(each) for each in event.effects]
            case ev.CompensationsInherited():
                step.compensations = event.steps

    def _apply_conversation(self, step: StepState, event: ev.Steered | ev.HandedOff) -> None:
        if isinstance(event, ev.Steered):
            self.unread_steering[event.id] = event
            self.steering_ids.add(event.id)
        else:
            step.handed_to, self.handoffs[event.agent] = event, event.to
            self.handoffs.pop(event.to, None)

    def _start(self, step: StepState, event: ev.StepStarted) -> None:
        if step.status == "new":
            step.first_seq, step.started_at, step.beside_failure = (
                event.seq,
                event.at,
                event.beside_failure,
            )
            if event.action == "tool" and event.name == "delegate":
                step.delegation = self._delegations = self._delegations + 1
            elif event.action == "agent" and step.parent and step.parent.kind not in USER_CODE:
                self._mark_replaced(step)
        if step.digest != event.digest:
            taint.inherit(step, event)
        if parent := step.parent:
            before, parent.latest_child = parent.latest_child, step
            # A step that an earlier execution left open is not running now.
            is_running = before and before.restarted_seq > self._resumed_seq
            if before and is_running and before is not step and before.status == "open":
                parent.concurrent = before.overlapped = step.overlapped = True
        step.restarted_seq = event.seq
        step.status, step.restarted_at, step.ended_at = "open", event.at, None
        step.revised |= step.digest not in (None, event.digest)
        step.action, step.name, step.digest = event.action, event.name, event.digest
        step.kind = event.kind
        if self.unsettled:
            self.unsettled.pop(step.key, None)
        if event.input is not None:
            step.input, step.changed_input = event.input, None
        step.definition = event.definition or step.definition

    def _end(
        self, step: StepState, event: ev.StepCompleted | ev.StepFailed | ev.StepCancelled
    ) -> None:
        step.last_seq, step.ended_at = event.seq, event.at
        if not step.adopted or isinstance(event, ev.StepCancelled):
            self.cancel_children(step)
        match event:
            case ev.StepCompleted():
                step.status, step.value, step.in_doubt = "completed", event.value, False
                step.withheld, step.is_choice = event.withheld, event.is_choice
                taint.pass_up(step)
                if step.name in (SEARCH_KNOWLEDGE, READ_KNOWLEDGE):
                    self.passages |= {each.id: each for each in passages_shown(event.value)}
                if step.effect:
                    step.effect.state, step.effect.arguments = "done", None
                elif step.kind == WRITES_STATE:
                    _mark_interaction(step)
                elif step.kind in USER_CODE:
                    for each in step.lineage():
                        each.ran_user_code = True
                # The root keeps its own steps, for a `reject_if` to read.
                if self._forget and step.children and step.parent is not self.top:
                    for below in [*step.walk()]:
                        self.steps.pop(below.key).drop_children()
                    step.drop_children()
                return
            case ev.StepFailed():
                step.status, step.value, step.error = "failed", event.partial, event.error
                step.causes, step.cleanup_steps = event.causes, event.cleanup_steps
                step.traceback, step.timed_out = event.traceback, _timed_out(step, event)
            case ev.StepCancelled():
                step.status = "cancelled"
                step.cancelled_after = event.at - step.parent.restarted_at if step.parent else 0
                step.causes = tuple(
                    c.key for c in step.children.values() if c.status == "cancelled"
                )
        if step.status == "failed":  # Its error and its partial work go to its caller.
            taint.pass_up(step)
        if step.in_doubt:
            self.unsettled[step.key] = step
        self._abandon(step)

    def _abandon(self, step: StepState) -> None:
        if step.parent and any(each.may_have_happened for each in step.all_effects):
            self.has_abandoned_effects = True
            step.parent.abandoned = _with(step.parent.abandoned, step)

    def _intend(self, step: StepState, event: ev.EffectIntended) -> None:
        arguments = step.exact_input
        hash = step.digest if step.changed_input is None else digest(arguments)
        assert hash is not None
        if step.effect is None:
            facts = (step.task_digest(), event.on_interrupt, event.function)
            _add_effect(step, effect := Effect(step.key, step.name, hash, *facts, arguments))
            step.effect = effect
        step.effect.state = "unknown"
        step.effect.acknowledged = step.effect.superseded = False
        step.effect.digest, step.effect.arguments = hash, arguments
        step.in_doubt = True
        step.effects += 1

    def _settle(
        self, step: StepState, event: ev.EffectFailed | ev.EffectPostponed | ev.EffectReturned
    ) -> None:
        step = self.unsettled.pop(step.key, step)  # A completed ancestor may have dropped the step.
        assert step.effect is not None
        step.in_doubt, step.effect.state, step.effect.arguments = False, "not_done", None
        step.effects -= isinstance(event, ev.EffectPostponed)
        if isinstance(event, ev.EffectReturned):
            step.effect.state, step.effect.late, step.late_result = "done", True, (event.value,)

    def _note(self, step: StepState, event: ev.Noted) -> None:
        step.notes = step.notes or {}
        step.notes[event.name] = event.data
        self.has_undo |= event.name == UNDO
        if event.name.startswith(STEERING_NOTE):
            self.unread_steering = {
                id: each for id, each in self.unread_steering.items() if id not in event.data
            }
        elif event.name == REOPENINGS_NOTE:
            step.reopenings = event.data
        elif event.name == HANDOFFS_NOTE and step is self.top:
            self.handoffs = dict(event.data)
        elif event.name.startswith(CITATIONS_NOTE):
            self.passages |= {each.id: each for each in passages_in(event.data)}
        elif event.name == HOOK_RESULT_NOTE and step.action in ("agent", "model"):
            for each in step.lineage():
                each.hooks_changed_result = True
        elif event.topic == "detour":
            self.detours.append(detour := Detour(**event.data))
            if detour.to is not None:
                self._replaced.add(detour.step)

    def _mark_replaced(self, step: StepState) -> None:
        """A workflow names a step's fallbacks and revisions after it, as in `credit.round-2`."""
        above, _, name = step.key.rpartition("/")
        while name := name.rpartition(".")[0]:
            original = self.steps.get(f"{above}/{name}")
            if original and (original.key in self._replaced or _REVISION.search(step.key)):
                for each in (original, *original.replacements):
                    each.replacement_prefix = f"{original.key}."
                    self._abandon(each)
                original.replacements = _with(original.replacements, step)

    def _apply_usage(self, step: StepState, event: ev.Reserved | ev.Spent | ev.Adopted) -> None:
        if isinstance(event, ev.Adopted):
            more = event.usage - step.adopted.usage if step.adopted else event.usage
            step.adopted, self.has_child_runs = event, True
            _mark_interaction(step)
            for effect in step.all_effects:  # The child run's new list replaces these.
                effect.superseded = True
            for effect in event.effects:
                _add_effect(step, replace(effect))
            for each in step.lineage():
                each.usage += more
            return
        if isinstance(event, ev.Reserved):
            self._reserved[step] = event.usage
            return
        self._reserved.pop(step, None)
        step.attempts += (event,)
        agent = None
        before, after = NOTHING, event.usage
        for each in step.lineage():
            if each.usage is not before:  # A step often has the same total as its only child.
                before, after = each.usage, each.usage + event.usage
            each.usage = after
            if agent is None and each.action == "agent":
                agent = each.name
        spender = agent or "", event.model
        self.spend[spender] = self.spend.get(spender, NOTHING) + event.usage

    def _apply_approval(
        self, step: StepState, event: ev.ApprovalAsked | ev.ApprovalAnswered | ev.ApprovalWithdrawn
    ) -> None:
        if isinstance(event, ev.ApprovalAsked):
            step.asking = self.approvals[event.approval.id] = event.approval
            self.waits[event.approval.id] = event.approval.wait
            _mark_interaction(step)
            return
        del self.waits[event.id]
        approval, step.asking = self.approvals.pop(event.id), None
        if isinstance(event, ev.ApprovalAnswered):
            step.answers += ((approval, event.answer),)
            step.answered_seq = event.seq
            if stale := self.stale_approvals.get(step.key):
                if event.answer.repeats(stale.answer):
                    del self.stale_approvals[step.key]
                    self.given_approvals[step.key] = stale._replace(approval=approval)
            elif step.action == "approval" and event.answer.approved:
                self.given_approvals[step.key] = GrantedApproval(approval, event.answer, event.seq)

    def _apply_wait(
        self, step: StepState, event: ev.WaitStarted | ev.WaitEnded | ev.WaitWithdrawn
    ) -> None:
        if isinstance(event, ev.WaitStarted):
            step.wait, step.wait_end = event.wait, None
            self.waits[event.wait.id] = event.wait
            _mark_interaction(step)
            return
        self.waits.pop(event.id, None)
        if isinstance(event, ev.WaitEnded):
            step.wait_end, step.answered_seq = event, event.seq
        else:
            step.wait = step.wait_end = None

    def _resume(self, event: ev.RunResumed) -> None:
        for step, usage in self._reserved.items():
            for each in step.lineage():
                each.lost += usage
        self._reserved.clear()
        # If the process died before it could end the run, nobody has seen the failure yet. The
        # failure is reported first, as it would have been without the crash.
        if self.outcome and self.outcome.status == "failed" and self.root:
            self._reopen((self.root.key,))
        self.terms, self.outcome, self.changes = event.terms, None, {}
        self._resumed_seq = event.seq
        self.steps_to_keep.update(event.keep)
        self.keeps_all |= event.keep_all

    def _reopen(self, keys: Iterable[str]) -> None:
        for step in filter(_can_reopen, map(self.step, keys)):
            step.status, step.error, step.value, step.traceback = "open", None, None, None
            step.retries, step.wait, step.wait_end = (), None, None
            self._try_again(step)

    def _try_again(self, step: StepState) -> None:
        causes = [*filter(_can_reopen, map(self.step, step.causes))]
        _note_steps_after(step, [each for each in causes if each.status == "failed"])
        step.causes = step.cleanup_steps = ()
        step.reopenings += 1
        self._reopen(each.key for each in causes)

    def _reset(self, step: StepState) -> None:
        assert step.parent is not None
        self.redone[step.key] = self.redone.get(step.key, 0) + 1
        for key, granted in list(self.given_approvals.items()):
            if step.may_have_acted and granted.seq < step.first_seq:
                self.stale_approvals[key] = self.given_approvals.pop(key)
        if step.status == "failed":
            _note_steps_after(step.parent, [step])
        self.cancel_children(step)
        for by_step in (self.given_approvals, self.stale_approvals, self.unsettled):
            for key in [key for key in by_step if f"{key}/".startswith(f"{step.key}/")]:
                del by_step[key]
        for effect in step.all_effects:
            effect.superseded = True
        for each in (step, *step.walk()):
            self._before_redo.setdefault(each.key, []).append((self.seq, each))
        self.discard(step)


def _timed_out(step: StepState, event: ev.StepFailed) -> bool:
    if event.timed_out is None:  # Journals of formats 1 and 2 say so only in the message.
        return event.error.kind == "timeout" and event.error.message.startswith(f'"{step.name}" ')
    return event.timed_out


def _can_reopen(step: StepState) -> bool:
    # A rejection is an answer, not a fault: a retry must not keep asking until it gets a yes.
    refused = step.error is not None and step.error.kind == "rejected"
    return step.status in ("failed", "cancelled") and not refused


def _note_steps_after(step: StepState, failed: Collection[StepState]) -> None:
    step.compensations = step.compensations_for(failed)
    for each in step.steps_after(failed):
        each.may_be_skipped = True


def _mark_interaction(step: StepState) -> None:
    for each in step.lineage():
        each.has_interactions = True


def _add_effect(step: StepState, effect: Effect) -> None:
    for each in step.lineage():
        each.all_effects = _with(each.all_effects, effect)


def _with(items: Sequence[T], item: T) -> list[T]:
    """Most steps have no such items, and share one empty tuple until they do."""
    grown = items if isinstance(items, list) else []
    grown.append(item)
    return grown
