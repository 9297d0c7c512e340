"""Workflow files: named workflows under `orchestration:`, and blocks that apply to all of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from covey.project.source import Source
from covey.types.schema import Place, invalid, one_or_more
from covey.types.values import Json
from covey.workflows.patterns import PATTERNS, workflow_from
from covey.workflows.spec import Shared, Spec
from covey.workflows.step import STEP_KEYS
from covey.workflows.workflow import Workflow

# Blocks that are merged entry by entry: a workflow's own entries override the file's.
_BY_ENTRY = ("conditions", "context_passing", "handoff_rules")
# The keys below which a workflow can be written in the place of a step.
_WITH_STEPS = (
    *("agents", "path", "steps", "agent", "initial", "aggregator", "supervisor", "rescorer"),
    *("routing_rules", "default", "default_path", "phases", "variants"),
)


class WorkflowFile(Shared):
    orchestration: dict[str, Any]


def workflows_in(file: Source) -> dict[str, Source]:
    names = file.checked(WorkflowFile.model_validate).orchestration
    return {name: file.within("orchestration").within(name) for name in names}


def workflow_in(file: Source, name: str, keys: Json) -> Workflow[Any]:
    """Raises `ValidationError`. The result holds the file's blocks, so it is stored complete."""
    workflow = workflow_from(name, keys)  # First as written, so that mistakes have their places.
    if file.value.keys() == {"orchestration"}:
        return workflow
    return workflow_from(name, _FileBlocks(file.value, name).added_to(keys))


class _FileBlocks:
    """The blocks at the top of a file, as they apply to one of its workflows."""

    def __init__(self, file: Json, name: str) -> None:
        self._blocks = {key: block for key, block in file.items() if key != "orchestration"}
        self._name = name
        self._siblings: list[Workflow[Any]] = []
        for other, keys in file["orchestration"].items() if "context_passing" in file else ():
            with suppress(ValidationError):  # The error is reported when that workflow loads.
                if other != name:
                    self._siblings += _with_nested(workflow_from(other, keys))

    def added_to(self, keys: Json, outside: tuple[Spec, ...] = ()) -> Json:
        spec = workflow_from(None, keys).spec
        merged = self._blocks | self._below(keys, (*outside, spec))
        for key in _BY_ENTRY:
            block, own = self._blocks.get(key), keys.get(key, {})
            if isinstance(block, Mapping) and isinstance(own, Mapping):
                fitting = {k: v for k, v in block.items() if _applies(key, k, spec)}
                if key == "context_passing":
                    fitting = {k: self._applicable(v, (*outside, spec)) for k, v in fitting.items()}
                merged[key] = {**fitting, **own}
        return merged

    def _below(self, keys: Json, outside: tuple[Spec, ...]) -> Json:
        """`keys`, with the blocks added to each workflow that is written inside."""

        def visit(value: Json) -> Json:
            if isinstance(value, list):
                return [visit(item) for item in value]
            if not isinstance(value, dict):
                return value
            if not (isinstance(value.get("pattern"), str) and value["pattern"] in PATTERNS):
                return self._below(value, outside)
            own = {key: value[key] for key in STEP_KEYS if key in value}
            return own | self.added_to({k: v for k, v in value.items() if k not in own}, outside)

        below = {key: visit(keys[key]) for key in _WITH_STEPS if key in keys}
        if isinstance(keys.get("branches"), dict):
            below["branches"] = {name: visit(each) for name, each in keys["branches"].items()}
        return keys | below

    def _applicable(self, rule: Json, specs: tuple[Spec, ...]) -> Json:
        """A rule without the steps that only the file's other workflows have."""
        callers = [each.spec for each in self._siblings if self._name in each.traits.members]

        def elsewhere(written: str) -> bool:
            here = any(spec.step_called(written) for spec in (*specs, *callers))
            return not here and any(each.spec.step_called(written) for each in self._siblings)

        return {"receives": [each for each in one_or_more(rule["receives"]) if not elsewhere(each)]}


def require_blocks_apply(file: Source, workflows: list[Workflow[Any]]) -> None:
    """A rule that fits none of the file's workflows is misspelt, and would guard nothing."""
    specs = [each.spec for workflow in workflows for each in _with_nested(workflow)]

    def check(value: Json) -> None:
        found: list[tuple[Place, str]] = [
            ((key, entry), "names steps that no workflow in this file has, in that order")
            for key in _BY_ENTRY
            if isinstance(value.get(key), Mapping)
            for entry in value[key]
            if not any(_applies(key, entry, spec) for spec in specs)
        ]
        if found:
            raise invalid(found)

    file.checked(check)


def reducers_in(workflow: Workflow[Any]) -> Iterator[str]:
    """Each `module:function` reducer of a workflow and of its nested workflows."""
    for each in _with_nested(workflow):
        for key in ("fan_in", "merge_strategy"):
            if isinstance(strategy := getattr(each.spec, key, None), str) and ":" in strategy:
                yield strategy


def _with_nested(workflow: Workflow[Any]) -> Iterator[Workflow[Any]]:
    yield workflow
    for member in workflow.traits.members:
        if isinstance(member, Workflow):
            yield from _with_nested(member)


def _applies(block: str, entry: str, spec: Spec) -> bool:
    if block == "context_passing":
        return spec.step_called(entry) is not None
    if block == "handoff_rules":
        return bool((pair := spec.handoff_between(entry)) and spec.hands_over(*pair))
    return True
