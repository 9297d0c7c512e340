"""The outputs of the planner, the critic and the reviewer. Models read the field descriptions."""

from dataclasses import replace
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from covey.agents.model import ModelAgent
from covey.agents.output import Output
from covey.execution.protocols import Agent
from covey.types.errors import CoveyError
from covey.types.task import Task
from covey.types.values import Json
from covey.workflows.flow import Flow

Score = Annotated[float, Field(ge=0, le=1)]


class RoleOutput(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)


class Subtask(RoleOutput):
    id: str = Field(min_length=1, max_length=100, description="A short name, such as find-api.")
    description: str = Field(min_length=1, description="All that the agent needs to know.")
    agent: str = Field(description="The name of one of the workers.")
    depends_on: list[str] = Field(default=[], description="The ids whose results it needs.")


class Plan(RoleOutput):
    subtasks: list[Subtask]


class Critique(RoleOutput):
    feedback: str = Field(default="", description="What is wrong, and how to mend it.")
    correctness: Score
    completeness: Score
    clarity: Score
    verdict: Annotated[
        Literal["APPROVE", "REVISE", "REJECT"],
        BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value),
    ]


class Review(RoleOutput):
    justification: str = Field(description="Why the work is or is not good enough.")
    quality_score: Score
    approved: bool
    answer: str = Field(description="The final answer, for the person who set the task.")


T = TypeVar("T", bound=RoleOutput)


class BadOutput(CoveyError):
    """The agent in a role completed, but its result does not match the role's output type."""

    kind = "output"


async def ask(flow: Flow, role: Agent | str, model: type[T], step: str, task: Task) -> T:
    """Call the agent in a role. For a model agent, `model` replaces its own output schema."""
    agent = flow.frame.find_agent(role)
    if isinstance(agent, ModelAgent):
        agent = replace(agent, output=model)
    return parse_as(model, await flow.call(agent, step, task), f'"{agent.name}"')


def parse_as(model: type[T], answer: Json, who: str) -> T:
    output = Output(model, who)
    try:
        parsed: T = output.typed(output.parse(answer) if isinstance(answer, str) else answer)
    except ValueError as problem:
        raise BadOutput(f"{who} gave no usable {model.__name__.lower()}: {problem}") from None
    return parsed
