"""The keys that every pattern takes, and the methods by which a pattern describes its shape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from covey.execution.protocols import Agent, OnFailure
from covey.guard.settings import AgentPolicy
from covey.reports.audit import AuditSettings
from covey.types.errors import unknown
from covey.types.limits import Budget, Retry
from covey.types.schema import Options, Place, invalid, schema_problem
from covey.types.values import Json
from covey.workflows.expression import Condition, Expression
from covey.workflows.step import AgentRef, Names, Step, Timeout, is_wait, name_of, require_distinct

MANUAL_REVIEW = "manual_review"
ACTIONS = ("fail", "skip_agent", "escalate", MANUAL_REVIEW)
TASK_NAMES = ("application", "input")
ALL_RESULTS = ("all_assessments", "all")

Confidence = Annotated[float, Field(ge=0, le=1, strict=True)]


class Handoff(Options):
    """Checked in this order, before the receiver runs."""

    fallback_if: Condition | None = None
    skip_if: Condition | None = None
    proceed_if: Condition | None = None

    def expressions(self) -> Iterator[Expression]:
        return filter(None, [self.fallback_if, self.skip_if, self.proceed_if])


class Fallbacks(Options):
    """Each is `fail`, `skip_agent`, `manual_review`, `escalate`, or a substitute agent."""

    agent_timeout: AgentRef = "fail"
    agent_error: AgentRef = "fail"
    orchestration_error: AgentRef = "fail"


class Receives(Options):
    receives: Names


def _expand_fallback(value: Any) -> Any:
    return value if isinstance(value, Mapping) else dict.fromkeys(Fallbacks.model_fields, value)


def _expand_mode(value: Any) -> Any:
    if isinstance(value, str) and value != "accumulative":
        example = "{risk: {receives: [credit]}}"
        raise ValueError(f"should be accumulative, or a mapping such as {example}")
    return {} if isinstance(value, str) else value


class Shared(Options):
    """The keys that may also be set at the top of a file, for all its workflows."""

    conditions: dict[str, Condition] = Field(default_factory=dict)
    context_passing: Annotated[
        dict[str, Receives],
        BeforeValidator(
            _expand_mode, json_schema_input_type=Literal["accumulative"] | dict[str, Receives]
        ),
    ] = Field(default_factory=dict)
    handoff_validation: bool = False
    confidence_threshold: Confidence = 0.7
    handoff_rules: dict[str, Handoff] = Field(default_factory=dict)
    retry_policy: Retry | None = None
    fallback: Annotated[
        Fallbacks, BeforeValidator(_expand_fallback, json_schema_input_type=str | Fallbacks)
    ] = Field(default_factory=Fallbacks)
    escalation_path: list[AgentRef] = Field(default_factory=list)
    audit: AuditSettings | None = None

    @field_validator("conditions")
    @classmethod
    def _check_not_circular(cls, conditions: dict[str, Expression]) -> dict[str, Expression]:
        for name, condition in conditions.items():
            if any(path[0] == name for path in paths_read(condition, conditions, keep_named=True)):
                raise invalid([((name,), "depends on itself")])
        return conditions


def paths_read(
    expression: Expression, named: Mapping[str, Expression], *, keep_named: bool = False
) -> Iterator[list[str]]:
    """The paths that an expression reads, through the named conditions that it uses."""
    stack, seen = [expression], set()
    while stack:
        for path in stack.pop().paths():
            if keep_named or path[0] not in named:
                yield path
            if path[0] in named and path[0] not in seen:
                seen.add(path[0])
                stack.append(named[path[0]])


@dataclass(frozen=True, slots=True)
class Position:
    """A point in a workflow: a step that starts there, or expressions that are read there."""

    before: Sequence[str]
    """The names of the steps and groups that have a result at this point."""
    step: Step | None = None
    expressions: Sequence[Expression] = ()
    extras: Sequence[str] = ()


def in_sequence(steps: Iterable[Step], before: Sequence[str] = ()) -> Iterator[Position]:
    for step in steps:
        yield Position(before, step)
        before = [*before, step.name]


class Spec(Shared):
    description: Annotated[str, BeforeValidator(lambda value: value or "")] = ""
    input_schema: Json = None
    timeout: Timeout = None
    budget: Budget = Field(default_factory=Budget)
    policy: AgentPolicy = Field(default_factory=AgentPolicy)
    result: str | None = None
    """The step whose result is the workflow's."""
    reject_if: Condition | None = None
    on_failure: OnFailure | None = None

    def positions(self) -> Iterator[Position]:
        """The pattern's structure, for static checks and diagrams."""
        return iter(())

    def groups(self) -> Iterable[str]:
        """The names of branches or phases, which have results as steps do."""
        return ()

    def other_agents(self) -> Iterable[Agent | str]:
        return ()

    def competing_steps(self) -> Iterable[Step]:
        """The steps of the parts among which the pattern picks one winner."""
        return ()

    def initial_step(self) -> str | None:
        """The step whose result's keys can be used as bare names in conditions."""
        with_results = (
            s for s in self.steps() if not is_wait(s.agent) or s.agent.key == "wait_for"
        )
        return next((step.name for step in with_results), None)

    def final_steps(self) -> Iterable[Step]:
        """The steps whose result, if they run, is the pattern's."""
        return ()

    def returns_result_of(self, step: Step) -> bool:
        """Whether the workflow is sure to return this step's result."""
        if self.reject_if or self.validates_results():
            return False
        return any(each is step and self.result in (None, step.name) for each in self.final_steps())

    def steps(self) -> Iterator[Step]:
        return (position.step for position in self.positions() if position.step)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*(step.name for step in self.steps()), *self.groups()]))

    def members(self) -> list[Agent | str]:
        """Every agent that the workflow may call, except `manual_review`, which may be a person."""
        fallbacks = [each for _, each in self.fallback if each not in ACTIONS]
        levels = self.escalation_levels()
        named = [*(step.agent for step in self.steps()), *fallbacks, *levels, *self.other_agents()]
        named += [step.undo for step in self.steps() if step.undo]
        return [each for each in named if each != MANUAL_REVIEW and not is_wait(each)]

    def step_called(self, reference: str) -> str | None:
        """The name of the step that `credit`, `credit_agent` or `credit_assessment` refers to."""
        by_agent = {name_of(step.agent): step.name for step in self.steps()}
        known = by_agent | {name: name for name in self.names()}
        by_stem = {stem(each): name for each, name in known.items()}
        return known.get(reference) or by_stem.get(stem(reference))

    def receives(self, step: Step) -> list[str] | None:
        """The names that a step receives, or None if it receives everything."""
        listed = self.context_passing.items()
        own = (each.receives for key, each in listed if self.step_called(key) == step.name)
        return next(own, None) if step.receives is None else step.receives

    def validates_results(self) -> bool:
        return self.handoff_validation

    def max_attempts(self) -> int:
        """The maximum number of attempts at a step whose confidence stays low."""
        return self.retry_policy.max_attempts if self.retry_policy else 3

    def fallback_for(self, step: str, failure_kind: str) -> Agent | str:
        fallback: Agent | str = getattr(self.fallback, failure_kind)
        return fallback

    def escalation_levels(self) -> Sequence[Agent | str]:
        """The agents that `escalate` passes a step's failure to, in order."""
        return self.escalation_path

    def levels_with_review(self) -> Sequence[Agent | str]:
        """The escalation levels, ending in `manual_review` unless they already include it."""
        levels = self.escalation_levels()
        return levels if MANUAL_REVIEW in levels else [*levels, MANUAL_REVIEW]

    def handoff_between(self, reference: str) -> tuple[str, str] | None:
        """The sender and the receiver of a rule such as `credit_to_income`."""
        parts = reference.split("_to_")
        for cut in range(1, len(parts)):
            sender = self.step_called("_to_".join(parts[:cut]))
            if sender and (receiver := self.step_called("_to_".join(parts[cut:]))):
                return sender, receiver
        return None

    def hands_over(self, sender: str, receiver: str) -> bool:
        starts = (each for each in self.positions() if each.step and each.step.name == receiver)
        return any(sender in each.before for each in starts)

    @field_validator("input_schema")
    @classmethod
    def _check_input_schema(cls, schema: Json) -> Json:
        if schema is not None and (problem := schema_problem(schema)):
            raise ValueError(problem)
        return schema

    @model_validator(mode="after")
    def _check_step_references(self) -> Self:
        names = self.names()
        found: list[tuple[Place, str]] = []
        if self.result is not None and self.result not in names:
            found.append((("result",), unknown("step", self.result, names)))
        for key in self.context_passing:
            if self.step_called(key) is None:
                found.append((("context_passing", key), unknown("step", stem(key), names)))
        for key in self.handoff_rules:
            if not ((pair := self.handoff_between(key)) and self.hands_over(*pair)):
                problem = f"should be SENDER_to_RECEIVER, in the order they run: {', '.join(names)}"
                found.append((("handoff_rules", key), problem))
        if found:
            raise invalid(found)
        return self


class DistinctStepsSpec(Spec):
    """The spec of a pattern in which no two steps may share a name."""

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        require_distinct(step.name for step in self.steps())
        return self


def stem(name: str) -> str:
    return name.removesuffix("_agent").removesuffix("_assessment")
