"""The agents that execute batches, evaluations and undos. Each is imported when it first runs."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from covey.execution.context import Context
from covey.execution.protocols import Agent, Traits
from covey.runtime.manager import RunManager
from covey.types.task import Task

_AGENTS = {
    "covey:batch": ("batch", "Batch", "Runs an agent on each row of a file."),
    "covey:eval": ("evaluation", "Evaluation", "Compares agents or models on the same cases."),
    "covey:undo": ("undo", "Undo", "Undoes the effects of a run."),
}


@dataclass(frozen=True, slots=True)
class _OwnAgent:
    name: str
    description: str
    traits: Traits
    """Its `kind` is also the name of its package."""
    class_name: str
    manager: Callable[[], RunManager]

    async def run(self, task: Task, ctx: Context) -> object:
        module = import_module(f"covey.runtime.{self.traits.kind}.agent")
        return await getattr(module, self.class_name)(self.manager).run(task, ctx)


def own_agents(manager: Callable[[], RunManager]) -> dict[str, Agent]:
    return {
        name: _OwnAgent(name, description, Traits(kind=kind), class_name, manager)
        for name, (kind, class_name, description) in _AGENTS.items()
    }
