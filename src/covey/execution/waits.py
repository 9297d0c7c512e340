"""A run's waits: approvals, timers, signals and questions. Each ends with an answer."""

import asyncio
import logging
import math
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from covey.execution.frame import Frame
from covey.execution.protocols import ApprovalCallback
from covey.execution.replay_order import LOOP_TURNS, ReplayOrder
from covey.execution.step_state import StepState
from covey.execution.threads import invoke
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import EXPIRED, YES, Answer, Approval, ApprovalKind, Risk, Wait
from covey.types.secrets import MARK, Secrets, holds_mask
from covey.types.values import Json, digest, plain

if TYPE_CHECKING:
    from covey.execution.execution import Execution

logger = logging.getLogger("covey")

# On a resume, an agent's own code may be slow to get back to the question that was answered.
REACH_SECONDS = 30
# A run is not suspended for a timer, or a signal's timeout, that ends sooner than this.
SHORT_WAIT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Approver:
    """What can answer approvals within this process: `--yes` and `on_approval`."""

    yes: bool = False
    callback: ApprovalCallback | None = None


class Restart(BaseException):
    """Makes `record` pass a step through the middleware again, as a resume would."""


class Waits:
    """Every answer, from this process or another, goes through the inbox. The first answer wins."""

    def __init__(self, run: "Execution", approver: Approver) -> None:
        self.run = run
        self.approver = approver
        self._waiting: dict[str, list[asyncio.Future[Answer]]] = {}
        self._reopenings = 0
        self._callbacks_running = 0
        self._unreached_answers: set[str] = set()
        self._reach_timer: asyncio.TimerHandle | None = None
        self._last_to_end: Frame | None = None

    @property
    def answer_pending(self) -> bool:
        """Whether an answer is being given here, or is not yet acted on. If so, do not suspend."""
        return bool(self._callbacks_running or self._unreached_answers)

    @property
    def short_wait_ends(self) -> float | None:
        """When the next timer or signal's timeout is due, if that is too soon to suspend for."""
        waits = filter(None, map(self.run.state.waits.get, self._waiting))
        moments = (each.until for each in waits if each.kind != "approval")
        soonest = min((each for each in moments if each is not None), default=math.inf)
        return soonest if soonest - self.run.clock.now() < SHORT_WAIT_SECONDS else None

    def is_only_waiting(self, step: StepState) -> bool:
        """Whether the step has made no other step, and is blocked on its own question or wait."""
        wait = step.asking or step.wait
        is_own = wait is not None and wait.id in self._waiting
        return is_own and step.action not in ("agent", "group") and not step.children

    def reopen(self, approver: Approver) -> None:
        """The waits of a cached execution go on."""
        self.approver = approver
        self._reopenings += 1

    def ask_approver_again(self) -> None:
        """After `reopen`, put the questions that the inbox has not answered to the approver."""
        for id in self.run.state.approvals if self.approver.yes or self.approver.callback else ():
            for answered in self._waiting.get(id, ()):
                answered.set_exception(Restart())

    async def wait(self, frame: Frame, wait: Wait, schema: Json = None) -> Answer:
        """Block for a timer, a signal or a question, unless the step has begun another already.

        `wait` gets its id and its step here.
        """
        step = frame.state
        if step.wait is None:
            self.start(frame, wait, schema)
        assert step.wait is not None
        if step.wait_end is None:
            await self._answer(frame, step.wait)
        assert step.wait_end is not None
        await self._in_order_of_answers(frame)
        return step.wait_end.answer

    def start(self, frame: Frame, wait: Wait, schema: Json = None) -> None:
        run = self.run
        wait = replace(wait, id=digest([run.id, frame.key, run.state.seq]), step=frame.key)
        root = None if run.root_run == run.id else run.root_run
        frame.emit(ev.WaitStarted(wait=wait, schema=schema, root_run=root))

    async def _in_order_of_answers(self, frame: Frame) -> None:
        """Several waits may have ended while the run was suspended. They go on in that order.

        The callers of each get the chance to cancel the others, so that a race has one winner.
        """
        await self._order.turn(frame.state.answered_seq)
        async with self._ending:
            last = self._last_to_end
            while last and last.parent and last is not frame:
                await last.parent.until(partial(_has_stopped, last))
                for _ in range(LOOP_TURNS):
                    await asyncio.sleep(0)
                # The race may be further up, as between the branches of a workflow.
                last = last.parent if last.parent.state.finished else None
            # A tool goes on to do its work after its approval, which nothing should wait for.
            self._last_to_end = frame if frame.state.action in ("approval", "wait") else None

    @cached_property
    def _order(self) -> ReplayOrder:
        return ReplayOrder()

    @cached_property
    def _ending(self) -> asyncio.Lock:
        return asyncio.Lock()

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

        `occasion` is thus a deduplication key, which differs when the question must be asked again.
        `step` is the step that the question is about, if that is not the frame's own.
        """
        run, step = self.run, step or frame.state
        id = self._id(step, kind, data, occasion)
        needs_person = needs_person or kind == "unknown_outcome"
        self.reached(step.key)
        for asked, given in step.answers:
            if asked.id == id:
                await self._in_order_of_answers(frame)
                return given
        approval = step.asking
        if approval is None or approval.id != id:
            self.withdraw(step)
            seconds = expires_in or frame.scope.limits.approval_timeout
            expires_at = None if seconds is None else run.clock.now() + seconds
            question = run.services.secrets.redact(question)
            agent, data = _agent_of(step, frame), plain(run.services.secrets.mask(data))
            facts = (id, run.id, step.key, agent, kind, question, data, tool, expires_at)
            approval = Approval(*facts, risk, needs_person)
            run.emit(ev.ApprovalAsked(step=step.key, approval=approval))
        yes = self.approver.yes and not needs_person
        answer = await self._answer(frame, approval.wait, yes=yes)
        await self._in_order_of_answers(frame)
        return answer

    async def until_a_child_is_answered(self, frame: Frame) -> None:
        """Go on with the waits of a step's children, without running the step's own code."""
        children = [each for each in frame.state.children.values() if each.status == "open"]
        waits = [each for each in self.run.state.waits.values() if self._step_of(each) in children]
        if waits and len(waits) == len(children):
            answers = [asyncio.create_task(self._answer(frame, each)) for each in waits]
            try:
                await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in answers:
                    each.cancel()

    def _step_of(self, wait: Wait) -> StepState:
        return self.run.state.step(wait.step)

    async def recorded_answer(self, frame: Frame) -> Answer:
        """The first answer that an approval step got."""
        await self._in_order_of_answers(frame)
        return frame.state.answers[0][1]

    async def _answer(self, frame: Frame, wait: Wait, *, yes: bool = False) -> Answer:
        """Block until the open `wait` has an answer. With `yes`, that is `--yes`."""
        run, id = self.run, wait.id
        self._stop_expecting_steps_after(frame.state)
        answered: asyncio.Future[Answer] = asyncio.Future()
        (waiting := self._waiting.setdefault(id, [])).append(answered)
        helpers: list[asyncio.Task[None]] = []
        reopenings = self._reopenings
        try:
            await run.flush()
            if wait.kind == "signal":
                await self._read_early_signals(frame)
            if (answer := self._at_once(wait, yes)) and not answered.done():
                await self._post(id, answer)
            if not answered.done():
                if answered is waiting[0]:  # One callback and one timer serve all waiters.
                    helpers = [asyncio.create_task(each) for each in self._helpers(wait)]
                with frame.waiting():
                    await answered
            if wait.kind == "approval" and reopenings != self._reopenings:
                # Days may have passed, so the hooks and the policy must see the call again.
                raise Restart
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
        run = self.run
        return digest([run.id, step.unique_key, kind, run.services.secrets.mask(data), occasion], 6)

    def deliver(self, id: str, answer: Answer) -> None:
        """Take an answer from the inbox, whether or not the step has asked again yet."""
        wait = self.run.state.waits.get(id)
        # The answer stays in the inbox for the next execution.
        if wait is None or self.run.ending:
            return
        # No step comes for the answer to an approval that is only being reconfirmed.
        is_renewal = wait.step in self.run.state.stale_approvals
        answered_event = ev.ApprovalAnswered if wait.kind == "approval" else ev.WaitEnded
        self.run.emit(answered_event(step=wait.step, id=id, answer=answer))
        if id not in self._waiting and not is_renewal:
            self._unreached_answers.add(wait.step)
            self.close()
            loop = asyncio.get_running_loop()
            self._reach_timer = loop.call_later(REACH_SECONDS, self._stop_expecting_steps)
        for answered in self._waiting.get(id, ()):
            if not answered.done():
                answered.set_result(answer)

    def reached(self, step: str) -> None:
        """Note that the run's code has reached this step."""
        if step in self._unreached_answers:
            self._unreached_answers.remove(step)
            self.run.top.notify()

    def _stop_expecting_steps(self) -> None:
        self.close()
        for step in list(self._unreached_answers):
            self.reached(step)

    def close(self) -> None:
        """Cancel the timer, which refers to the execution and would keep it in memory."""
        if self._reach_timer:
            self._reach_timer.cancel()
        self._reach_timer = None

    def _stop_expecting_steps_after(self, asking: StepState) -> None:
        """Sequential code cannot reach a later answered step while `asking` waits."""
        callers = set(asking.lineage())
        for key in list(self._unreached_answers):
            answered = self.run.state.step(key).lineage()
            if not any(each.overlapped for each in answered if each not in callers):
                self.reached(key)

    def withdraw(self, step: StepState) -> None:
        for event in list(step.withdrawals()):
            self.run.emit(event)

    async def _read_early_signals(self, frame: Frame) -> None:
        run, above = self.run, frame.parent
        while above and len(above.children) == 1:
            above = above.parent
        if above:  # Other steps may be about to wait too, for signals that came before this one.
            await asyncio.sleep(run.clock.settle_seconds)
        for id, answer in (await run.journal_call(run.writer.answers())).items():
            self.deliver(id, answer)

    def _at_once(self, wait: Wait, yes: bool) -> Answer | None:
        if wait.until is not None and wait.until <= self.run.clock.now():
            return EXPIRED
        return YES if yes else None

    def _helpers(self, wait: Wait) -> list[Coroutine[Any, Any, None]]:
        helpers = []
        if wait.until is not None:
            helpers.append(self._expire(wait.id, wait.until))
        if self.approver.callback and (approval := self.run.state.approvals.get(wait.id)):
            helpers.append(self._call_approver(approval, self.approver.callback))
        return helpers

    async def _expire(self, id: str, moment: float) -> None:
        clock = self.run.clock
        while (left := moment - clock.now()) > 0:  # The system's time may be set meanwhile.
            await clock.sleep(min(left, SHORT_WAIT_SECONDS))
        if not self.run.ending:  # A cached execution's run has no owner.
            await self._post(id, EXPIRED)

    async def _call_approver(self, approval: Approval, callback: ApprovalCallback) -> None:
        self._callbacks_running += 1
        try:
            if answer := await call_approver(callback, approval, self.run.services.secrets):
                await self._post(approval.id, answer)
        finally:
            self._callbacks_running -= 1
            self.run.top.notify()

    async def _post(self, id: str, answer: Answer) -> None:
        self.deliver(id, await self.run.journal_call(self.run.writer.post(id, answer)))


def _has_stopped(frame: Frame) -> bool:
    return frame.done or frame.blocked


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
