"""Checks a workflow's conditions and `receives` against its step order and its agents' schemas."""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache

from covey.execution.protocols import Agent
from covey.types.errors import unknown
from covey.types.schema import referenced
from covey.types.values import Json
from covey.workflows.expression import Expression
from covey.workflows.namespace import BUILT_IN
from covey.workflows.spec import ALL_RESULTS, TASK_NAMES, Position, Spec, stem
from covey.workflows.step import Assignment, Step

OutputOf = Callable[[Agent | str], Json]
"""An agent's output schema, if it has one."""

_EXPRESSION_KEYS = (
    *("condition", "conditions", "handoff_rules", "reject_if", "until", "prompt", "input"),
    *("items", "tag", "key", "findings"),
)
_OPEN_SCHEMA_KEYWORDS = (
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "dependentSchemas"),
    *("allOf", "anyOf", "oneOf", "then", "else", "$ref"),
)


@dataclass(frozen=True, slots=True)
class Fault:
    text: str
    """The faulty text, as written in the file under one of the keys in `under`."""
    under: Collection[str]
    message: str
    certain: bool = True
    """False if some input could make the text valid, in which case it must not stop a run."""


@dataclass(frozen=True, slots=True)
class CallerNames:
    """The result names of the enclosing workflows: those available at the call, and all of them."""

    earlier: set[str]
    later: set[str]


def passed_to(member: Agent | str, spec: Spec) -> set[str]:
    """The names of the results that a workflow can have when it calls one of its members."""
    positions = [each for each in spec.positions() if each.step and each.step.agent == member]
    if len(positions) < spec.members().count(member):  # Also a fallback, or in a team.
        return {*spec.names(), "merged"}
    # A step that is retried receives its own last result.
    return {name for each in positions if each.step for name in (*each.before, each.step.name)}


def find_faults(
    spec: Spec, output_of: OutputOf, outside: Callable[[], CallerNames]
) -> Iterator[Fault]:
    """`outside` is slow in a large project, so it is called only for a name that looks wrong."""
    checker = _Checker(spec, output_of, cache(outside))
    rules = [(spec.handoff_between(key), rule) for key, rule in spec.handoff_rules.items()]
    selective = {spec.step_called(key): each.receives for key, each in spec.context_passing.items()}
    for position in spec.positions():
        expressions = list(position.expressions)
        if step := position.step:
            expressions += step.expressions()
            for pair, rule in rules:
                if pair and pair[1] == step.name and pair[0] in position.before:
                    expressions += rule.expressions()
            references = selective.get(step.name, []) if step.receives is None else step.receives
            yield from checker.received(references, position)
        for expression in expressions:
            yield from checker.expression(expression, position)
    if spec.reject_if:
        yield from checker.expression(spec.reject_if, Position(spec.names(), extras=["result"]))


_Fields = Mapping[str, Json] | None
_Problem = tuple[str, bool]
"""What is wrong, and whether that is certain."""


class _Checker:
    def __init__(self, spec: Spec, output_of: OutputOf, outside: Callable[[], CallerNames]) -> None:
        self._spec = spec
        self._names = spec.names()
        self._initial = spec.initial_step()
        self._outside = outside
        self._other_input = {id(step) for step in _steps_with_other_input(spec)}
        # Routes may give one name to several agents, and a fallback may answer for any step.
        self._outputs: dict[str, list[Json]] = defaultdict(list)
        substitutes = [*(agent for _, agent in spec.fallback), *spec.escalation_path]
        substitute_outputs = [*filter(None, map(output_of, substitutes))]
        for step in spec.steps():
            self._outputs[step.name] += [output_of(step.agent), *substitute_outputs]
        for name in spec.groups():
            self._outputs[name].append(None)

    def received(self, references: Sequence[str], position: Position) -> Iterator[Fault]:
        for reference in references:
            if reference in (*TASK_NAMES, *ALL_RESULTS, "failure") or reference in position.before:
                continue
            name = self._spec.step_called(reference)
            if name in position.before or stem(reference) in map(stem, self._outside().earlier):
                continue
            if name is None and reference not in self._outside().later:
                known = [*self._names, *self._outside().earlier, *TASK_NAMES, *ALL_RESULTS]
                problem = unknown("step", stem(reference), known)
            else:
                problem = f'step "{name or reference}" has not run by then. Move it earlier.'
            yield Fault(reference, ["receives"], f"receives: {problem}")

    def expression(self, expression: Expression, position: Position) -> Iterator[Fault]:
        named, parts = self._spec.conditions, [expression]
        reads = []
        for part in parts:
            for name, *keys in part.paths():
                if name in position.extras:
                    continue
                if name not in named:
                    reads.append((part, name, keys))
                elif named[name] not in parts:
                    parts.append(named[name])
        tested = {word for part in parts for word in _keys_tested(part)}
        for part, name, keys in reads:
            if not tested.isdisjoint([name, *keys]):
                continue
            if problem := self._check_path(name, keys, position):
                message, certain = problem
                # If a named condition is used too early, report the use and not the definition.
                at = expression if message.startswith("step ") else part
                yield Fault(at.text, _EXPRESSION_KEYS, f'in "{at.text}": {message}', certain)

    def _check_path(self, name: str, keys: list[str], position: Position) -> _Problem | None:
        if name == "steps" and keys and keys[0] in self._names:
            name, *keys = keys
            if name not in position.before and name not in self._outside().earlier:
                return _too_early(name), True
        if name in position.before:
            return _missing_field(self._outputs.get(name, [None]), keys, f'the output of "{name}"')
        input_schema = None if id(position.step) in self._other_input else self._spec.input_schema
        sources = {"the input": [input_schema]}
        if self._initial is not None and self._initial in position.before:
            sources[f'the output of "{self._initial}"'] = self._outputs[self._initial]
        listed = [_fields(schema, schema) for each in sources.values() for schema in each]
        problem = None
        for what, schemas in sources.items():
            if matching := [each for each in schemas if name in (_fields(each, each) or ())]:
                problem = _missing_field(matching, [name, *keys], what)
                break
        else:
            if name in TASK_NAMES:
                problem = _missing_field([input_schema], keys, "the input")
            elif name not in (*BUILT_IN, "failure") and "result" not in position.extras:
                problem = self._unknown_name(name, keys, position, listed)
        return None if problem is None or name in self._outside().earlier else problem

    def _unknown_name(
        self, name: str, keys: list[str], position: Position, listed: list[_Fields]
    ) -> _Problem | None:
        """Where a schema is open or absent, any name could be a key of the input."""
        closed = None not in listed
        if name in self._names:
            return _too_early(name), closed or bool(keys)
        if (closed or keys) and name in self._outside().later:
            return _too_early(name), closed
        known = {*position.before, *self._spec.conditions}.union(*(each or () for each in listed))
        if closed or get_close_matches(name, known, cutoff=0.8):
            return unknown("name", name, known), closed
        return None


def _too_early(step: str) -> str:
    return (
        f'step "{step}" has not run by then. '
        f"Move it earlier, or write input.{step} for a field of the input."
    )


def _steps_with_other_input(spec: Spec) -> Iterator[Step]:
    """The steps of each branch or phase whose own input replaces the workflow's."""
    for _, value in spec:
        parts = value.values() if isinstance(value, dict) else value
        for part in parts if isinstance(value, dict | list) else ():
            if isinstance(part, Assignment) and part.input is not None:
                yield from getattr(part, "agents", ())


def _keys_tested(expression: Expression) -> Iterator[object]:
    """The keys whose presence the expression tests, as in `'note' in credit`."""
    for node in ast.walk(expression.tree):
        match node:
            case ast.Compare(left=ast.Constant(value=key), ops=[ast.In() | ast.NotIn()]):
                yield key


def _missing_field(schemas: Sequence[Json], keys: Sequence[str], what: str) -> _Problem | None:
    """Why none of `schemas` has the field that `keys` lead to."""
    parts = [(schema, schema) for schema in schemas]
    for key in keys:
        known: set[str] = set()
        found = []
        for part, root in parts:
            if (fields := _fields(part, root)) is None:
                return None
            known.update(fields)
            found += [(fields[key], root)] if key in fields else []
        if not (parts := found):
            return f"{what} has no such field: {unknown('field', key, known)}", True
    return None


def _fields(part: Json, root: Json) -> _Fields:
    """A schema's properties, or None if it lists none or allows additional properties."""
    for _ in range(20):  # References may form a cycle.
        if not isinstance(part, dict):
            return None
        if part.get("properties"):
            is_open = any(part.get(key, False) is not False for key in _OPEN_SCHEMA_KEYWORDS)
            required = part.get("required")
            named = dict.fromkeys(required if isinstance(required, list) else ())
            return None if is_open else named | part["properties"]
        others = [each for each in part.get("anyOf", ()) if each != {"type": "null"}]
        if "$ref" in part:
            part = referenced(part["$ref"], root)
        else:
            part = others[0] if len(others) == 1 else None
    return None
