"""One step of a workflow, written as an agent's name or as a mapping with options."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from covey.adapters.foreign import foreign
from covey.agents.function import FunctionAgent
from covey.execution.protocols import Agent
from covey.types.limits import Seconds
from covey.types.schema import Options
from covey.workflows.expression import Expression, Template, TextTemplate, placeholders

Timeout = Annotated[
    Seconds | None, Field(validation_alias=AliasChoices("timeout", "timeout_seconds"))
]


STEP_KEYS = ("prompt", "input", "receives", "weight")


def one_or_more(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Names = Annotated[list[str], BeforeValidator(one_or_more, json_schema_input_type=str | list[str])]


def _agent(given: Any) -> Agent | str:
    if adapted := foreign(given):
        return adapted
    if isinstance(given, Agent) or (isinstance(given, str) and given.strip()):
        return given
    if callable(given):
        return FunctionAgent(given)
    raise ValueError("should be the name of an agent")


AgentRef = Annotated[Any, PlainValidator(_agent, json_schema_input_type=str)]


def name_of(agent: Agent | str) -> str:
    return agent if isinstance(agent, str) else agent.name


class Assignment(Options):
    """Without a prompt or an input of its own, a part of a workflow gets the workflow's."""

    prompt: TextTemplate | None = None
    input: Template = None
    timeout: Timeout = None

    def expressions(self) -> Iterator[Expression]:
        return placeholders([self.prompt, self.input])


class Step(Assignment):
    """With `pattern` in the place of `agent`, the other keys are those of a nested workflow."""

    build_workflow: ClassVar[Callable[[str | None, Any], Agent]]
    """Builds a nested workflow. The `patterns` package sets this, since patterns import `Step`."""

    agent: AgentRef
    name: str = Field(default="", validation_alias=AliasChoices("name", "tag"))
    receives: Names | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _short_forms(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            given = {"agent": _agent(given)}
        elif "pattern" in given:
            own = {key: given[key] for key in STEP_KEYS if key in given}
            rest = {key: value for key, value in given.items() if key not in own}
            given = own | {"agent": cls.build_workflow(None, rest)}
        elif "agent" not in given and "name" in given:
            given = {"agent": given["name"], **given}
        step = validate(given)
        return step if step.name else step.model_copy(update={"name": name_of(step.agent)})


Steps = Annotated[
    list[Step],
    Field(min_length=1, validation_alias=AliasChoices("agents", "path", "steps")),
]


def require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f'two steps are called "{name}", so one result would hide the other. '
                f"Give one another name, as in {{agent: {name}, name: {name}_again}}"
            )
