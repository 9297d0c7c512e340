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


class Form(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)


class Subtask(Form):
    id: str = Field(min_length=1, max_length=100, description="A short name, such as find-api.")
    description: str = Field(min_length=1, description="All that the agent needs to know.")
    agent: str = Field(description="The name of one of the workers.")
    depends_on: list[str] = Field(default=[], description="The ids whose results it needs.")


class Plan(Form):
    subtasks: list[Subtask]


class Critique(Form):
    feedback: str = Field(default="", description="What is wrong, and how to mend it.")
    correctness: Score
    completeness: Score
    clarity: Score
    verdict: Annotated[
        Literal["APPROVE", "REVISE", "REJECT"],
        BeforeValidator(lambda given: given.upper() if isinstance(given, str) else given),
    ]


class Review(Form):
    justification: str = Field(description="Why the work is or is not good enough.")
    quality_score: Score
    approved: bool
    answer: str = Field(description="The final answer, for the person who set the task.")


F = TypeVar("F", bound=Form)


class Unusable(CoveyError):
    """The agent in a role completed, but its result does not fit the expected form."""

    kind = "output"


async def ask(flow: Flow, role: Agent | str, form: type[F], step: str, task: Task) -> F:
    """Call the agent in a role. For a model agent, `form` replaces its own output schema."""
    agent = flow.frame.find_agent(role)
    if isinstance(agent, ModelAgent):
        agent = replace(agent, output=form)
    return filled_in(form, await flow.call(agent, step, task), f'"{agent.name}"')


def filled_in(form: type[F], answer: Json, who: str) -> F:
    output = Output(form, who)
    try:
        filled: F = output.typed(output.parse(answer) if isinstance(answer, str) else answer)
    except ValueError as problem:
        raise Unusable(f"{who} gave no usable {form.__name__.lower()}: {problem}") from None
    return filled
