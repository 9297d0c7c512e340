"""Runs an external agent: each call is one opaque step, with questions for a person in between."""

import asyncio
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypedDict, Unpack

from covey.adapters.base import Adapter, BuiltIn, Pause
from covey.adapters.catalogue import BUILT_IN, adapter_for, description_of
from covey.adapters.job import Job
from covey.adapters.task_parts import InputRefused, require_file_kinds, shared_parts
from covey.adapters.usage import UsageMeter
from covey.agents.output import Output, OutputLike
from covey.execution.context import Context, ask_person, call_target, frame_of
from covey.execution.protocols import Traits
from covey.execution.tool import Arguments, FunctionStep, OnInterrupt
from covey.types.errors import ConfigError, CoveyError, Failure, NothingDone, PartlyDone, StepError
from covey.types.events import AdapterActivity
from covey.types.limits import Budget, BudgetLike, Limits, LimitsLike
from covey.types.outcome import Answer
from covey.types.secrets import MARK, Secrets, holds_mask
from covey.types.task import Task
from covey.types.typed import holds_instances
from covey.types.values import Json, clip, plain

# This key marks a pause in a step's result. A real result that has the key is wrapped.
_PAUSE = "covey:pause"


class AdaptOptions(TypedDict, total=False):
    name: str
    description: str
    adapter: str
    """Default: the adapter that recognises the object."""
    output: OutputLike
    on_interrupt: OnInterrupt
    model: str
    """The model that the agent uses, as `provider/model`. It sets the price of the tokens."""
    limits: LimitsLike
    budget: BudgetLike


class ForeignAgent:
    def __init__(self, target: Any, /, **options: Unpack[AdaptOptions]) -> None:
        own_name = target if isinstance(target, str) else getattr(target, "name", None)
        self.name: str = options.get("name") or (own_name if isinstance(own_name, str) else "")
        what = f'agent "{self.name or type(target).__name__}"'
        if extra := options.keys() - AdaptOptions.__optional_keys__:
            known = ", ".join(sorted(AdaptOptions.__optional_keys__))
            raise ConfigError(f"{what}: covey.adapt takes no {min(extra)}=. It takes: {known}.")
        for key in ("name", "description", "adapter", "model"):
            if not isinstance(options.get(key, ""), str):
                raise ConfigError(f"{what}: {key}= should be text, not {options.get(key)!r}.")
        if not (adapter := options.get("adapter") or adapter_for(target)):
            raise ConfigError(f"{what}: no adapter recognises it. Name an adapter with adapter=.")
        self.target, self.adapter, self.options = target, adapter, options
        self.description: str = options.get("description") or description_of(target)
        self._output = Output(options["output"], what) if "output" in options else None
        self._entry = BUILT_IN.get(adapter)
        # Each call gets a copy with its own `invoke`. Building the step checks `on_interrupt`.
        self._step = FunctionStep(
            name=self.name,
            invoke=_noop,
            on_interrupt=options.get("on_interrupt"),
            timeout=math.inf,  # A call may use models many times, so only the agent times out.
            changes_files=bool(self._entry and self._entry.changes_files),
        )
        self.traits = Traits(
            kind=adapter,
            is_remote=_is_remote(adapter, target),
            limits=Limits.of(options.get("limits"), f"{what}: limits"),
            budget=Budget.of(options.get("budget"), f"{what}: budget"),
            typed=self._output.typed if self._output else None,
            output_schema=self._output.schema if self._output else None,
        )

    def called(self, name: str) -> "ForeignAgent":
        options: AdaptOptions = {**self.options, "name": name, "adapter": self.adapter}
        return self if name == self.name else ForeignAgent(self.target, **options)

    def stands_for(self, value: object) -> bool:
        """Whether `value` is this agent's target, either bare or adapted with the same options."""
        if not isinstance(value, ForeignAgent):
            return value is self.target
        ours: Mapping[str, object] = self.options
        return value.target is self.target and all(
            ours.get(key) == option
            for key, option in value.options.items()
            if key not in ("name", "adapter")
        )

    def __repr__(self) -> str:
        return f"<{self.adapter} agent {self.name}>"

    async def run(self, task: Task, ctx: Context) -> Json:
        frame = frame_of(ctx)
        meter = UsageMeter(frame, self.options.get("model"))
        shared, secrets = shared_parts(task, ctx), frame.run.services.secrets
        # Redact before clipping, or the clip could leave half of a secret.
        label = {"prompt": clip(secrets.redact(task.prompt), 500)}
        state: Json = None
        answers: dict[str, Answer] = {}
        for number in range(1, frame.scope.limits.iterations + 1):
            step = frame.child(f"call-{number}")
            if not step.state.finished:
                await meter.require_budget(frame)
            invoke = partial(self._call, task, shared, meter, state, answers)
            call = replace(self._step, invoke=invoke, composite=await self._is_composite(ctx))
            try:
                result = await call_target(step, call, label)
            except StepError as error:
                frame.partial = error.partial
                await meter.settle()
                raise
            await meter.settle()
            if not (isinstance(result, dict) and _PAUSE in result):
                return self._validate_output(result)
            if "refusal" in result:
                raise CoveyError(result["refusal"], kind="output")
            if result[_PAUSE] is None:
                return self._validate_output(result["result"])
            state = result[_PAUSE]["state"]
            answers = await _ask_all(ctx, number, result[_PAUSE]["questions"])
        limit = f"{frame.scope.limits.iterations} pauses (limits.iterations)"
        raise CoveyError(f'"{self.name}" reached its limit of {limit}', kind="iterations")

    async def _is_composite(self, ctx: Context) -> bool:
        if not (self._entry and self._entry.composite):
            return False
        # The user may have given an adapter of their own that name.
        return isinstance(await frame_of(ctx).run.services.adapter(self.adapter, ctx), BuiltIn)

    async def _call(
        self,
        task: Task,
        shared: Collection[str],
        meter: UsageMeter,
        state: Json,
        answers: Mapping[str, Answer],
        _: Arguments,
        ctx: Context,
    ) -> Json:
        frame, started = frame_of(ctx), time.monotonic()

        def report(
            phase: Literal["started", "completed", "paused", "failed"], error: Failure | None = None
        ) -> None:
            seconds = None if phase == "started" else time.monotonic() - started
            frame.announce(
                AdapterActivity(
                    adapter=self.adapter, agent=self.name, phase=phase, seconds=seconds, error=error
                )
            )

        job = Job(task.copy(), ctx, meter, plain(state), answers, shared)
        job.schema = self.traits.output_schema
        job.on_interrupt = self.options.get("on_interrupt")
        job.may_have_effects = False
        try:
            adapter: Adapter = await frame.run.services.adapter(self.adapter, ctx)
            report("started")
            if not (isinstance(adapter, BuiltIn) and adapter.gets_unmasked_task):
                job.task = job.task.masked(frame.run.services.secrets)
            if not answers:
                require_file_kinds(ctx.agent, task, adapter.file_kinds)
            job.may_have_effects = True
            result = await adapter.run(self.target, job)
        except BaseException as error:
            job.cancelled.set()
            failure = Failure.of(error)
            if isinstance(error, asyncio.CancelledError):
                failure = Failure("cancelled", "it was cancelled")
            message = frame.run.services.secrets.mask(failure.message)
            report("failed", Failure(failure.kind, message))
            if isinstance(error, Exception) and not await self._is_composite(ctx):
                raise _classify(error, job) from error
            raise
        report("paused" if isinstance(result, Pause) else "completed")
        if isinstance(result, Pause):
            return {_PAUSE: result}
        if self._output and holds_instances(result):
            try:
                result = self._validate_output(result)
            except CoveyError as error:  # Recorded as the call's result, so no retry repeats it.
                return {_PAUSE: None, "refusal": str(error)}
        if isinstance(result, dict) and _PAUSE in result:
            return {_PAUSE: None, "result": result}
        return result

    def _validate_output(self, result: Json) -> Json:
        if self._output is None:
            return result
        try:
            if holds_mask(result):
                raise ValueError(f"it holds {MARK}, which stands for a secret and is no real value")
            return (self._output.parse if isinstance(result, str) else self._output.checked)(result)
        except ValueError as error:
            message = f'the result of "{self.name}" does not match its output: {error}'
            raise CoveyError(message, kind="output", partial=result) from None


def adapt(target: object, /, **options: Unpack[AdaptOptions]) -> ForeignAgent:
    """Give another framework's agent a description, caps or other options.

    Without options, pass the object directly. The default name is the name it is added under.
    """
    return ForeignAgent(target, **options)


def foreign(value: object, name: str | None = None) -> ForeignAgent | None:
    """Wrap another framework's agent as a named `ForeignAgent`. Returns None for anything else."""
    if not isinstance(value, ForeignAgent):
        if adapter_for(value) is None:
            return None
        value = ForeignAgent(value)
    if not (name or value.name):
        raise ConfigError(
            f'this {value.adapter} agent needs a name: runtime.add("NAME", agent), or '
            "covey.adapt(agent, name=...)"
        )
    return value.called(name or value.name)


def _is_remote(adapter: str, target: object) -> bool:
    if adapter == "mcp":  # A project's own server has tools, which say what they return.
        return not (isinstance(target, str) or getattr(target, "tool", None))
    return adapter in BUILT_IN and BUILT_IN[adapter].is_remote


def _classify(error: Exception, job: Job) -> CoveyError:
    """Convert `error` to a class that says whether the call may be retried without asking."""
    failure = Failure.of(error)
    work = error.partial if isinstance(error, CoveyError) else None
    if failure.kind == "unknown_outcome":
        return CoveyError(failure.message, kind=failure.kind, partial=work)
    # After a pause the agent is halfway, even if this call has done nothing.
    can_restart = not job.answers or isinstance(error, ConfigError)
    if isinstance(error, InputRefused) or (can_restart and not job.may_have_effects):
        return NothingDone(failure.message, kind=failure.kind, partial=work)
    if any(answer.approved for answer in job.answers.values()):
        # An approval covers one execution, and a retry would give the framework the same approval.
        return CoveyError(failure.message, kind="unknown_outcome", partial=work)
    return PartlyDone(failure.message, kind=failure.kind, partial=work)


async def _ask_all(ctx: Context, number: int, questions: Mapping[str, Json]) -> dict[str, Answer]:
    """Ask all the questions at once. The framework handles a rejection, as for any tool call."""
    asked = (
        ask_person(
            ctx,
            each["text"],
            each["data"],
            f"call-{number}.ask-{n}",
            tool=each["tool"],
            needs_person=each["needs_person"],
        )
        for n, each in enumerate(questions.values(), 1)
    )
    answers = zip(questions, await asyncio.gather(*asked), strict=True)
    secrets = frame_of(ctx).run.services.secrets
    return {key: _masked(answer, questions[key]["data"], secrets) for key, answer in answers}


def _masked(answer: Answer, asked: Json, secrets: Secrets) -> Answer:
    """Mask secrets, since a framework may show the answer to its model. Programs never pause."""
    answer = replace(answer, note=secrets.redact(answer.note), data=secrets.mask(answer.data))
    if answer.arguments is None:
        return answer
    arguments, own = {}, asked if isinstance(asked, dict) else {}
    for name, value in answer.arguments.items():
        if name in own and value in (own[name], secrets.mask(own[name])):
            value = own[name]  # The person saw it masked, and left it as the framework gave it.
        elif secrets.mask(value) != value:
            # Unmasked, the secret would reach the model. Masked, the tool would get the mask.
            note = f'the corrected argument "{name}" holds a secret, which this agent may not see'
            return Answer(False, by="covey", note=note)
        arguments[name] = value
    return replace(answer, arguments=arguments)


async def _noop(*_: object) -> None:
    pass
