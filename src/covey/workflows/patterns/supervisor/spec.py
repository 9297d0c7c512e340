"""The keys of `pattern: supervisor`."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from covey.execution.protocols import Agent
from covey.types.limits import Count
from covey.types.schema import one_or_more
from covey.workflows.spec import MANUAL_REVIEW, Spec
from covey.workflows.step import AgentRef

DEFAULT_WORKERS = ("covey:researcher", "covey:coder", "covey:general", "*")


class SupervisorSpec(Spec):
    planner: AgentRef = "covey:planner"
    """Breaks the task into subtasks."""
    critic: AgentRef = "covey:critic"
    """Scores the result of each subtask."""
    reviewer: AgentRef = "covey:reviewer"
    """Judges the work as a whole, and writes the answer."""
    workers: Annotated[
        list[AgentRef], BeforeValidator(one_or_more, json_schema_input_type=str | list[str])
    ] = Field(default_factory=lambda: [*DEFAULT_WORKERS], min_length=1)
    """The agents that the planner may choose: names, or globs of the project's agents."""
    approval: Annotated[bool, Field(strict=True)] = False
    """Whether a person has to approve the plan."""
    max_revisions: Annotated[int, Field(ge=0, strict=True)] = 3
    """How often the critic can send one subtask back."""
    max_subtasks: Count = 20
    """The maximum number of subtasks in a plan."""
    concurrency: Count = 10
    """How many subtasks run at once."""
    remember: Annotated[bool, Field(strict=True)] = True
    """Whether approved results go into memory, for later subtasks and runs to find."""

    @field_validator("planner", "critic", "reviewer")
    @classmethod
    def _check_not_manual_review(cls, role: Agent | str) -> Agent | str:
        if role == MANUAL_REVIEW:
            raise ValueError("should be an agent. To ask a person, call ctx.approve in an agent.")
        return role

    def roles(self) -> list[Agent | str]:
        return [self.planner, self.critic, self.reviewer]

    def other_agents(self) -> Iterable[Agent | str]:
        return [*self.roles(), *(each for each in self.workers if not is_glob(each))]


def is_glob(worker: Agent | str) -> bool:
    return isinstance(worker, str) and "*" in worker
