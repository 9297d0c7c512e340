"""The agents that come with covey. The `covey:` prefix avoids clashes with a project's agents."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name

from covey.execution.protocols import Agent

SUPERVISOR = "covey:supervisor"
CODER = "covey:coder"
ROLES = tuple(f"covey:{each}" for each in ("planner", "researcher", "coder", "critic", "reviewer"))


@cache
def built_in_agent(name: str) -> Agent:
    """`name` is `SUPERVISOR` or one of `ROLES`."""
    from covey.project.markdown import ProjectContext, agent_from, read_agent
    from covey.workflows.patterns.supervisor.pattern import Supervisor

    if name == SUPERVISOR:
        return Supervisor(name, description="Plans a task, has it done, and checks the work.")
    path = Path(str(files("covey.agents") / "roles" / f"{name.removeprefix('covey:')}.md"))
    return agent_from(*read_agent(path, name), name, ProjectContext(resolve_name))[0]
