"""Resolves the bare names in a condition or a template."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from covey.types.errors import unknown
from covey.types.task import Task
from covey.types.values import Json
from covey.workflows.expression import ConditionError, Expression

BUILT_IN = ("input", "application", "prompt", "steps")


@dataclass(slots=True)
class Namespace:
    """Looks a name up in the named conditions, the step results, the input and `fallbacks`.

    `extras`, such as a fan-out's `item`, are searched first, and `BUILT_IN` last.
    """

    task: Task
    results: Mapping[str, Json]
    steps: Collection[str] = ()
    conditions: Mapping[str, Expression] = field(default_factory=dict)
    extras: Mapping[str, Json] = field(default_factory=dict)
    fallbacks: list[Json] = field(default_factory=list)
    used: dict[str, Json] = field(default_factory=dict)

    def __call__(self, name: str) -> Json:
        value = self._resolve(name)
        # When a condition tests a result, another name must not silently shadow a result's key.
        result = self.extras.get("result")
        shadowed = isinstance(result, dict) and result.get(name, value) != value
        if shadowed and name not in (*self.extras, *self.conditions):
            other = "steps" if name in self.results else "input"
            raise ConditionError(
                f'"{name}" could mean two things here. Write result.{name} or {other}.{name}.'
            )
        return value

    def _resolve(self, name: str) -> Json:
        if name in self.extras:
            return self.extras[name]
        if name in self.conditions:
            return self.conditions[name].value(self, self.used)
        if name in self.results:
            return self.results[name]
        task = self.task
        built_in = (task.input, task.input, task.prompt, dict(self.results))
        others = [each for each in (task.input, *self.fallbacks) if isinstance(each, dict)]
        others.append(dict(zip(BUILT_IN, built_in, strict=True)))
        for values in others:
            if name in values:
                return values[name]
        if name in self.steps:
            raise ConditionError(
                f'step "{name}" has no result: it was skipped, or has not run. '
                f"Test for that with '{name}' in steps."
            )
        known = {*self.extras, *self.conditions, *self.results}.union(*others)
        raise ConditionError(unknown("name", name, known))

    def decide(self, condition: Expression, about: str) -> Json:
        """Evaluate a condition, and return the decision to record in the audit trail."""
        outcome = condition.holds(self, self.used)
        return {"about": about, "rule": condition.text, "outcome": outcome, "values": self.used}
