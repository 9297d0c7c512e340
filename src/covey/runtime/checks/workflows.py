"""Finds the mistakes in a workflow that show before it runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from covey.execution.protocols import Agent, traits_of
from covey.project.problems import Diagnostic, Severity, diagnostics_of
from covey.runtime.checks.context import CheckContext
from covey.runtime.registry import Registry
from covey.types.values import Json
from covey.workflows.checks import CallerNames, find_faults, passed_to
from covey.workflows.spec import MANUAL_REVIEW, Spec
from covey.workflows.workflow import Workflow


class WorkflowChecker:
    def __init__(self, registry: Registry, roots: Sequence[Agent]) -> None:
        self._registry, self._roots = registry, roots

    def mistakes(self, context: CheckContext) -> Iterator[Diagnostic]:
        if not isinstance(agent := context.agent, Workflow):
            return
        outside = partial(self._outside, agent, context.source.lost if context.source else ())
        for each in find_faults(agent.spec, self._output_of, outside):
            severity: Severity = "error" if each.certain else "warning"
            yield context.mistake(each.text, each.message, each.under, severity)
        if isolated := self._isolated_competitor(agent.spec):
            message = (
                f'"{isolated}" has isolation: worktree, and this workflow picks one winner, so '
                "the losers' changes would be merged too. Let each part return its change as "
                "a patch, without editing files, and apply the winner's in a later step."
            )
            yield context.mistake("worktree", message, ["isolation"])
        # A person must not silently take the place of an agent whose file is broken.
        asks = any(step.agent == MANUAL_REVIEW for step in agent.spec.steps())
        if asks and self._registry.is_broken(MANUAL_REVIEW):
            yield from diagnostics_of(str(self._registry.missing("agent", MANUAL_REVIEW)))

    def _isolated_competitor(self, spec: Spec) -> str | None:
        """A worktree is merged when its call completes, which is before a winner is known."""
        if not (steps := [*spec.competing_steps()]):
            return None
        others = [step.agent for step in spec.steps() if step not in steps]
        waiting = [*(s.agent for s in steps), *(e for e in spec.members() if e not in others)]
        for agent in filter(None, map(self._find, waiting)):
            if (traits := traits_of(agent)).isolation:
                return agent.name
            steps += agent.spec.steps() if isinstance(agent, Workflow) else ()
            waiting += [each for each in traits.members if each not in waiting]
        return next((step.name for step in steps if step.isolation), None)

    def _find(self, wanted: Agent | str) -> Agent | None:
        return self._registry.find(wanted) if isinstance(wanted, str) else wanted

    def _output_of(self, wanted: Agent | str) -> Json:
        agent = self._find(wanted)
        return None if agent is None else traits_of(agent).output_schema

    def _outside(self, workflow: Workflow[Any], lost: Iterable[str]) -> CallerNames:
        """The result names that a workflow gets from every workflow that uses it as a step."""
        outside, waiting, seen = CallerNames({*lost}, set()), [workflow], {id(workflow)}
        for inner in waiting:
            for caller, member in self._callers[id(inner)]:
                outside.earlier.update(passed_to(member, caller.spec))
                outside.later.update(caller.spec.names())
                if id(caller) not in seen:
                    seen.add(id(caller))
                    waiting.append(caller)
        return outside

    @cached_property
    def _callers(self) -> dict[int, list[tuple[Workflow[Any], Agent | str]]]:
        """By `id(workflow)`: each calling workflow, with the reference that the caller uses."""
        callers = defaultdict(list)
        waiting, seen = [*self._roots, *self._registry.agents.values()], set()
        for each in waiting:
            if isinstance(each, Workflow) and id(each) not in seen:
                seen.add(id(each))
                for member in each.traits.members:
                    if isinstance(found := self._find(member), Workflow):
                        callers[id(found)].append((each, member))
                        waiting.append(found)
        return callers
