"""A run's waits: asks a step's questions, and delivers the answers."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from covey.execution.frame import Frame
from covey.execution.protocols import ApprovalCallback
from covey.execution.step_state import StepState
from covey.execution.threads import invoke
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import EXPIRED, YES, Answer, Approval, ApprovalKind, Risk
from covey.types.secrets import MARK, Secrets, holds_mask
from covey.types.values import Json, digest, plain

if TYPE_CHECKING:
    from covey.execution.execution import Execution

logger = logging.getLogger("covey")

# On a resume, an agent's own code may be slow to get back to the question that was answered.
CLAIM_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Approver:
    """What can answer approvals within this process: `--yes` and `on_approval`."""

    yes: bool = False
    callback: ApprovalCallback | None = None


class Waits:
    """Every answer, from this process or another, goes through the inbox. The first answer wins."""

    def __init__(self, run: "Execution", approver: Approver) -> None:
        self._run = run
        self.approver = approver
        self._waiting: dict[str, list[asyncio.Future[Answer]]] = {}
        self._callbacks_running = 0
        self._unclaimed: set[str] = set()

    @property
    def answer_pending(self) -> bool:
        """Whether an answer is being given here, or is not yet acted on. If so, do not suspend."""
        return bool(self._callbacks_running or self._unclaimed)

    async def ask(
        self,
        frame: Frame,
        kind: ApprovalKind,
        question: str,
        data: Json,
        *,
        occasion: Json,
        tool: str | None = None,
        expires_in: float | None = None,
        needs_person: bool = False,
        risk: Risk | None = None,
        step: StepState | None = None,
    ) -> Answer:
        """Block until answered. The same step, `kind`, `data` and `occasion` are asked once.

        `step` is the step that the question is about, if that is not the frame's own.
        """
        run, step = self._run, step or frame.state
        id = self._id(step, kind, data, occasion)
        needs_person = needs_person or kind == "unknown_outcome"
        self.reached(step.key)
        for asked, given in step.answers:
            if asked.id == id:
                return given
        approval = step.asking
        if approval is None or approval.id != id:
            self.withdraw(approval)
            seconds = expires_in or frame.scope.limits.approval_timeout
            expires_at = None if seconds is None else run.clock.now() + seconds
            question = run.services.secrets.redact(question)
            agent, data = _agent_of(step, frame), plain(run.services.secrets.mask(data))
            facts = (id, run.id, step.key, agent, kind, question, data, tool, expires_at)
            approval = Approval(*facts, risk, needs_person)
            run.emit(ev.ApprovalAsked(step=step.key, approval=approval))
        self._stop_expecting_steps_after(frame.state)

        answered: asyncio.Future[Answer] = asyncio.Future()
        (waiting := self._waiting.setdefault(id, [])).append(answered)
        helpers: list[asyncio.Task[None]] = []
        try:
            await run.flush()
            if (answer := self._at_once(approval, needs_person)) and not answered.done():
                await self._post(id, answer)
            if not answered.done():
                if answered is waiting[0]:  # One callback and one timer serve all waiters.
                    helpers = [asyncio.create_task(each) for each in self._helpers(approval)]
                with frame.waiting():
                    await answered
            return answered.result()
        finally:
            waiting.remove(answered)
            if not waiting:
                del self._waiting[id]
            for helper in helpers:
                helper.cancel()

    def was_asked(self, step: StepState, kind: ApprovalKind, data: Json, occasion: Json) -> bool:
        asked = [*(approval for approval, _ in step.answers), *filter(None, [step.asking])]
        return bool(asked) and self._id(step, kind, data, occasion) in {each.id for each in asked}

    def _id(self, step: StepState, kind: ApprovalKind, data: Json, occasion: Json) -> str:
        run = self._run
        return digest([run.id, step.unique_key, kind, run.services.secrets.mask(data), occasion], 6)

    def deliver(self, id: str, answer: Answer) -> None:
        """Take an answer from the inbox, whether or not the step has asked again yet."""
        approval = self._run.state.approvals.get(id)
        # The answer stays in the inbox for the next execution.
        if approval is None or self._run.ending:
            return
        # No step claims the answer to an approval that is only being reconfirmed.
        is_renewal = approval.step in self._run.state.stale_approvals
        self._run.emit(ev.ApprovalAnswered(step=approval.step, id=id, answer=answer))
        if id not in self._waiting and not is_renewal:
            self._unclaimed.add(approval.step)
            asyncio.get_running_loop().call_later(CLAIM_SECONDS, self.reached, approval.step)
        for answered in self._waiting.get(id, ()):
            if not answered.done():
                answered.set_result(answer)

    def reached(self, step: str) -> None:
        """Note that the run's code has reached this step."""
        if step in self._unclaimed:
            self._unclaimed.remove(step)
            self._run.top.notify()

    def _stop_expecting_steps_after(self, asking: StepState) -> None:
        """Sequential code cannot reach a later answered step while `asking` waits."""
        callers = set(asking.lineage())
        for key in list(self._unclaimed):
            answered = self._run.state.step(key).lineage()
            if not any(each.overlapped for each in answered if each not in callers):
                self.reached(key)

    def withdraw(self, approval: Approval | None) -> None:
        if approval:
            self._run.emit(ev.ApprovalWithdrawn(step=approval.step, id=approval.id))

    def _at_once(self, approval: Approval, needs_person: bool) -> Answer | None:
        if approval.expires_at is not None and approval.expires_at <= self._run.clock.now():
            return EXPIRED
        return YES if self.approver.yes and not needs_person else None

    def _helpers(self, approval: Approval) -> list[Coroutine[Any, Any, None]]:
        helpers = []
        if approval.expires_at is not None:
            helpers.append(self._expire(approval.id, approval.expires_at))
        if self.approver.callback:
            helpers.append(self._call_approver(approval, self.approver.callback))
        return helpers

    async def _expire(self, id: str, moment: float) -> None:
        await self._run.clock.sleep(moment - self._run.clock.now())
        await self._post(id, EXPIRED)

    async def _call_approver(self, approval: Approval, callback: ApprovalCallback) -> None:
        self._callbacks_running += 1
        try:
            if answer := await call_approver(callback, approval, self._run.services.secrets):
                await self._post(approval.id, answer)
        finally:
            self._callbacks_running -= 1
            self._run.top.notify()

    async def _post(self, id: str, answer: Answer) -> None:
        self.deliver(id, await self._run.journal_call(self._run.writer.post(id, answer)))


def _agent_of(step: StepState, frame: Frame) -> str:
    agents = (each.name for each in step.lineage() if each.action == "agent" and each.name)
    return frame.scope.agent if step is frame.state else next(agents, frame.scope.agent)


def check_answer(approval: Approval, answer: Answer) -> None:
    """Refuse a contradictory answer, while the question can still get another."""
    if approval.kind == "unknown_outcome" and answer.approved and answer.data is not None:
        raise ConfigError(
            f"approving {approval.id} runs {approval.tool} again, so it takes no data. If the call "
            "did take effect, reject with its result as data. The approval still waits."
        )
    shown = approval.data if approval.tool and isinstance(approval.data, dict) else {}
    for name, value in (answer.arguments or {}).items():
        if holds_mask(value) and value != shown.get(name):
            raise ConfigError(
                f'the corrected argument "{name}" holds {MARK}, which stands for a secret. Leave '
                "the argument as it was, or give all of its value. The approval still waits."
            )


async def call_approver(
    callback: ApprovalCallback, approval: Approval, secrets: Secrets
) -> Answer | None:
    """The answer of an `on_approval`. If the callback fails, the question stays open."""
    try:
        # A copy: what is approved must be what was recorded, whatever the callback does to it.
        reply = await invoke(partial(callback, replace(approval, data=plain(approval.data))))
        if isinstance(reply, bool):
            return Answer(reply, by="callback")
        if reply is None or isinstance(reply, Answer):
            answer = reply and Answer(**plain(reply))
            if answer:
                check_answer(approval, answer)
            return answer
        raise TypeError(f"expected True, False, an Answer or None, not {reply!r}")
    except Exception as error:
        problem = secrets.redact(repr(error))
        logger.error("on_approval failed, so %s still waits: %s", approval.id, problem)
        return None
