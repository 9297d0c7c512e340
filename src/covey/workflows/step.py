"""One step of a workflow, written as an agent's name or as a mapping with options."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeGuard, cast

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    model_validator,
)

from covey.adapters.foreign import foreign
from covey.agents.function import FunctionAgent
from covey.execution.protocols import Agent, Isolation
from covey.types.limits import Seconds
from covey.types.schema import Options, one_or_more
from covey.workflows.expression import Expression, Template, TextTemplate, placeholders
from covey.workflows.waiting import SLEEP, WAIT_KEYS, WaitAction, WaitKeys

Timeout = Annotated[
    Seconds | None, Field(validation_alias=AliasChoices("timeout", "timeout_seconds"))
]
STEP_KEYS = ("prompt", "input", "receives", "undo", "isolation", "weight")


Names = Annotated[list[str], BeforeValidator(one_or_more, json_schema_input_type=str | list[str])]


def _to_agent(value: Any) -> Agent | str:
    if isinstance(value, WaitAction):
        return cast("Agent", value)
    if adapted := foreign(value):
        return adapted
    if isinstance(value, Agent) or (isinstance(value, str) and value.strip()):
        return value
    if callable(value):
        return FunctionAgent(value)
    raise ValueError("should be the name of an agent")


AgentRef = Annotated[Any, PlainValidator(_to_agent, json_schema_input_type=str)]


def name_of(agent: Agent | str) -> str:
    return agent if isinstance(agent, str) else agent.name


class Assignment(Options):
    """The task of a step or a group. The prompt and the input default to the workflow's."""

    prompt: TextTemplate | None = None
    input: Template = None
    timeout: Timeout = None

    def expressions(self) -> Iterator[Expression]:
        return placeholders([self.prompt, self.input])


class Step(Assignment):
    """With `pattern` instead of `agent`, the other keys define a nested workflow."""

    build_workflow: ClassVar[Callable[[str | None, Any], Agent]]
    """Builds a nested workflow. The `patterns` package sets this, since patterns import `Step`."""

    agent: AgentRef
    name: str = Field(default="", validation_alias=AliasChoices("name", "tag"))
    """The name by which later steps refer to this step's result. Default: the agent's name."""
    receives: Names | None = None
    undo: str | None = None
    """The agent that undoes this step. Its input is the step's result."""
    isolation: Isolation | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _expand_short_form(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            value = {"agent": _to_agent(value)}
        elif not value.keys().isdisjoint(WAIT_KEYS):
            value = WaitKeys.model_validate(value).step_keys()
        elif "pattern" in value:
            step_keys = {key: value[key] for key in STEP_KEYS if key in value}
            workflow_keys = {key: item for key, item in value.items() if key not in step_keys}
            value = step_keys | {"agent": cls.build_workflow(None, workflow_keys)}
        elif "agent" not in value and "name" in value:
            value = {"agent": value["name"], **value}
        step = validate(value)
        return step if step.name else step.model_copy(update={"name": name_of(step.agent)})


def _number_sleeps(steps: list[Step]) -> list[Step]:
    """Sleeps have no results, so nobody should have to name them."""
    sleeps = (n for n, step in enumerate(steps) if step.name == SLEEP and is_wait(step.agent))
    for count, place in list(enumerate(sleeps, 1))[1:]:
        steps[place] = steps[place].model_copy(update={"name": f"{SLEEP}_{count}"})
    return steps


def is_wait(agent: object) -> TypeGuard[WaitAction]:
    return isinstance(agent, WaitAction)


Steps = Annotated[
    list[Step],
    Field(min_length=1, validation_alias=AliasChoices("agents", "path", "steps")),
    AfterValidator(_number_sleeps),
]


def require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f'two steps are called "{name}", so one result would hide the other. '
                f"Rename one of the steps, as in {{agent: {name}, name: {name}_again}}"
            )
