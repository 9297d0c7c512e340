"""The base class of all patterns, which makes a workflow an agent."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from covey.execution.context import Context, frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import Traits
from covey.types.defaults import with_defaults
from covey.types.errors import ConfigError, CoveyError, Rejected, StepError
from covey.types.limits import Limits
from covey.types.schema import mismatch
from covey.types.task import Task
from covey.types.values import Json, as_text
from covey.workflows.definitions import record_definitions
from covey.workflows.fallbacks import StepFailure, recover
from covey.workflows.flow import SKIPPED, Flow
from covey.workflows.spec import Spec

S = TypeVar("S", bound=Spec)

RESULTS = "results"
"""The note in which a run's root workflow stores its step results for the run's `reject_if`."""
DEFAULTS_NOTE = "input-defaults"
"""The note that says whether a workflow's steps got the defaults of its `input_schema`."""
_TIMED_GROUP = "in-time"
# The errors that a pattern raises itself, outside any step.
_PATTERN_ERROR_KINDS = ("condition", "no_route", "consensus")


class Workflow(ABC, Generic[S]):
    """A pattern takes the keys of its YAML as keywords. Agents may be objects as well as names."""

    pattern: ClassVar[str]
    spec_type: ClassVar[type[Any]]

    def __init__(self, name: str, /, **keys: Any) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"a {type(self).__name__} needs a name as its first argument")
        self._set_up(name, self.spec_type.of(keys, f'workflow "{name}"'), keys)

    @classmethod
    def validated(cls, name: str, keys: Mapping[str, Any]) -> Self:
        """Like the constructor, but raises `ValidationError`, which locates each mistake."""
        workflow = cls.__new__(cls)
        workflow._set_up(name, cls.spec_type.model_validate(keys), keys)
        return workflow

    def _set_up(self, name: str, spec: S, keys: Mapping[str, Any]) -> None:
        self.name = name
        self.description = spec.description
        self.spec = spec
        # `skip_agent` does not apply when the whole workflow has failed.
        self._has_substitute = spec.fallback.orchestration_error not in ("fail", "skip_agent")
        # A workflow that holds Python objects is not stored, so a resume uses the current code.
        stored = {"name": name, "pattern": self.pattern, **keys} if _is_data(keys) else None
        # With a substitute, `_with_timeout` applies the timeout instead.
        limits = Limits(timeout=spec.timeout) if spec.timeout and not self._has_substitute else None
        self.traits = Traits(
            kind="workflow",
            limits=limits,
            budget=spec.budget,
            restrictions=spec.policy.restrictions(name),
            definition=as_text(stored) if stored else None,
            input_schema=spec.input_schema,
            members=spec.members(),
            on_failure=spec.on_failure,
        )

    @abstractmethod
    async def execute(self, flow: Flow) -> Json:
        """Run the steps, and return the pattern's result."""

    async def run(self, task: Task, ctx: Context) -> Json:
        task = self._with_defaults(task, frame_of(ctx))
        spec, flow = self.spec, Flow(self.spec, task, ctx)
        flow.frame.scope, flow.frame.partial = replace(flow.frame.scope, hierarchy=None), flow.own
        record_definitions(flow.frame, self.traits.members)
        if spec.audit:
            flow.frame.note("audit", spec.audit.given())
        if spec.input_schema is not None and (problem := mismatch(task.input, spec.input_schema)):
            raise CoveyError(f'the input of "{self.name}" is wrong: {problem}', kind="input")
        timed = spec.timeout and self._has_substitute
        result = await (self._with_timeout(flow) if timed else self._result(flow))
        result = None if result is SKIPPED else result
        if spec.reject_if:
            namespace = flow.namespace(result=result)
            namespace.fallbacks.append(result)
            decision = namespace.decide(spec.reject_if, "reject_if")
            flow.record_decision(**decision)
            if decision["outcome"]:
                raise Rejected(f"reject_if: {spec.reject_if.text} holds", partial=result)
        if flow.frame.scope.depth == 0 and flow.frame.run.state.terms.reject_if:
            flow.frame.note(RESULTS, flow.own)
        return result

    def _with_defaults(self, task: Task, frame: Frame) -> Task:
        """Apply the input defaults, unless this run's steps already started without them."""
        filled = with_defaults(task.input, self.spec.input_schema)
        if filled == task.input:
            return task
        applies = frame.note(DEFAULTS_NOTE, not frame.state.children)
        return replace(task, input=filled) if applies else task

    async def _with_timeout(self, flow: Flow) -> Json:
        """Time the steps as a group, so that the workflow outlives the timeout and falls back."""
        try:
            return await flow.group(_TIMED_GROUP, self._result, flow.task, self.spec.timeout)
        except StepError as error:
            if not flow.group_timed_out(error):
                raise
            flow.frame.handled(error)
        message = f'"{self.name}" reached its timeout of {self.spec.timeout:g} s'
        return await self._fall_back(flow, CoveyError(message, kind="timeout"))

    async def _result(self, flow: Flow) -> Json:
        try:
            last = await self.execute(flow)
            return last if self.spec.result is None else flow.own.get(self.spec.result, SKIPPED)
        except StepError:  # This error has already been through the fallbacks.
            raise
        except CoveyError as error:
            if not (self._has_substitute and error.kind in _PATTERN_ERROR_KINDS):
                raise
            own_error = error
        return await self._fall_back(flow, own_error)

    async def _fall_back(self, flow: Flow, error: CoveyError) -> Json:
        failure = StepFailure(self.name, "orchestration_error", error)
        return await recover(flow, failure, replace(flow.task, context=flow.results))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def _is_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, str | int | float)
