"""Records a workflow's agents when it begins, so that all its steps use one version of each."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from covey.agents.model import ModelAgent
from covey.execution.frame import Frame
from covey.execution.protocols import Agent, Services, traits_of
from covey.tools import delegate
from covey.types.errors import ConfigError

DEFINITIONS = "definitions"
"""The name of the note that holds the agents' definitions, by agent name."""


def record_definitions(frame: Frame, members: Iterable[Agent | str]) -> None:
    recorded = (frame.state.notes or {}).get(DEFINITIONS)
    if recorded is None:
        found = dict(_definitions(frame.run.services, members, set(frame.scope.definitions)))
        recorded = frame.note(DEFINITIONS, found) if found else {}
    frame.scope = replace(frame.scope, definitions={**recorded, **frame.scope.definitions})


def _definitions(
    services: Services, members: Iterable[Agent | str], seen: set[str]
) -> Iterator[tuple[str, str]]:
    """The definitions of agents called by name, at any depth. Agent objects are not recorded."""
    for member in members:
        if isinstance(member, str):
            if member in seen:
                continue
            seen.add(member)
        with contextlib.suppress(ConfigError):  # The step that needs the agent reports it.
            agent = services.agent(member)
            if isinstance(member, str) and (definition := traits_of(agent).definition):
                yield member, definition
            yield from _definitions(services, _called_by(agent, services), seen)


def _called_by(agent: Agent, services: Services) -> Iterable[Agent | str]:
    if not isinstance(agent, ModelAgent):
        return traits_of(agent).members
    may_delegate = not {delegate.NAME, "*"}.isdisjoint(agent.toolset.names)
    return [*(agent.delegates_in(services) if may_delegate else ()), *agent.handoff_names]
