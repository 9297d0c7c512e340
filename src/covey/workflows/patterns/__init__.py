"""The workflow patterns, one per module, and how to build a workflow from its YAML keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, field_validator

from covey.execution.protocols import Agent
from covey.types.errors import unknown
from covey.workflows.patterns.conditional import Conditional
from covey.workflows.patterns.confidence import ConfidenceFilter
from covey.workflows.patterns.fan_out import FanOut
from covey.workflows.patterns.hierarchical import Hierarchical
from covey.workflows.patterns.loop import Loop
from covey.workflows.patterns.parallel import Parallel
from covey.workflows.patterns.phases import Phases
from covey.workflows.patterns.sequential import Sequential
from covey.workflows.patterns.split import Split
from covey.workflows.patterns.supervisor.pattern import Supervisor
from covey.workflows.step import Step
from covey.workflows.workflow import Workflow

_CLASSES: list[type[Workflow[Any]]] = [
    Sequential,
    Parallel,
    Conditional,
    Hierarchical,
    Phases,
    FanOut,
    Loop,
    ConfidenceFilter,
    Split,
    Supervisor,
]
PATTERNS = {each.pattern: each for each in _CLASSES}


class _Header(BaseModel, defer_build=True):
    pattern: str = "sequential"
    name: str | None = None

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        if pattern not in PATTERNS:
            raise ValueError(unknown("pattern", pattern, PATTERNS))
        return pattern


def workflow_from(name: str | None, keys: Any) -> Workflow[Any]:
    """Raises Pydantic's `ValidationError`, which says where in `keys` each mistake is."""
    header = _Header.model_validate(keys)
    options = {key: value for key, value in keys.items() if key not in _Header.model_fields}
    return PATTERNS[header.pattern].validated(name or header.name or header.pattern, options)


# Importing any pattern runs this module, so every pattern can nest every other.
Step.build_workflow = workflow_from


def restored(definition: Mapping[str, Any], current: Agent | None) -> Workflow[Any]:
    """The recorded workflow, with the current restrictions, limits and budget for the resume."""
    workflow = workflow_from(None, definition)
    if isinstance(current, Workflow):
        now = current.traits
        workflow.traits = replace(
            workflow.traits, limits=now.limits, budget=now.budget, restrictions=now.restrictions
        )
    return workflow
