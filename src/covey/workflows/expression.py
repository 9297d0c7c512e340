"""Conditions and templates. They are data: a small, checked subset of Python's expressions."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator
from simpleeval import InvalidExpression, SimpleEval

from covey.types.errors import CoveyError, unknown
from covey.types.values import Json, as_text, clip, encode

MAX_CHARACTERS = 2000
MAX_DEPTH = 100
_MAX_NUMBER = 1e308
_CONSTANTS = {"true": True, "false": False, "null": None}
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ORDER = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_ALLOWED = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.List, ast.Tuple, ast.Load),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, *_ARITHMETIC),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.In, ast.NotIn, *_ORDER),
)
_FORBIDDEN = {
    ast.Call: "function calls",
    ast.Pow: "powers",
    ast.Is: "`is`; use ==",
    ast.IsNot: "`is not`; use !=",
    ast.BitAnd: "&; use `and`",
    ast.BitOr: "|; use `or`",
    **dict.fromkeys([ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp], "comprehensions"),
}
_NUMERAL = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
_PLACEHOLDER = re.compile(r"\$(\$?)\{([^{}]*)\}")

Lookup = Callable[[str], Json]
"""The value of a bare name. Raises `ConditionError` if there is none."""


class ConditionError(CoveyError):
    kind = "condition"


@dataclass(frozen=True, slots=True)
class Expression:
    text: str
    tree: ast.expr = field(repr=False, compare=False)

    @classmethod
    def parse(cls, source: object) -> "Expression":
        """Raises `ValueError` with what is wrong."""
        if isinstance(source, Expression):
            return source
        if not isinstance(source, str | bool):
            raise ValueError("should be a condition, such as credit.score > 650")
        text = as_text(source).strip()
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"is over the limit of {MAX_CHARACTERS:,} characters")
        try:
            tree = ast.parse(f"({text}\n)", mode="eval").body
            ast.parse(text.replace("\n", " "), mode="eval")  # Otherwise `a) or (b` would pass.
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            hint = "Compare with ==, and combine with and, or, not."
            raise ValueError(f'"{clip(text, 80)}" is not a valid expression. {hint}') from None
        if syntax := _forbidden_syntax(tree):
            raise ValueError(f'"{clip(text, 80)}": conditions cannot use {syntax}')
        return cls(text, tree)

    def paths(self) -> Iterator[list[str]]:
        """Each name that the expression reads, with its keys, such as ["credit", "score"]."""
        stack: list[ast.AST] = [self.tree]
        while stack:
            node = stack.pop()
            if (path := _path(node)) is None:
                stack += reversed(list(ast.iter_child_nodes(node)))
            elif path[0] not in _CONSTANTS:
                yield path

    def value(self, lookup: Lookup, used: dict[str, Json] | None = None) -> Json:
        """Evaluate the expression. Each field that is read is added to `used`, for the audit."""
        return self._evaluate(lookup, used, lambda value: value)

    def holds(self, lookup: Lookup, used: dict[str, Json] | None = None) -> bool:
        return bool(self._evaluate(lookup, used, _to_bool))

    def _evaluate(
        self, lookup: Lookup, used: dict[str, Json] | None, convert: Callable[[Json], Json]
    ) -> Json:
        try:
            evaluator = _Evaluator(lookup, {} if used is None else used)
            return convert(evaluator.eval(self.text, self.tree))
        except (ConditionError, ArithmeticError, InvalidExpression, RecursionError) as error:
            raise ConditionError(f'in "{self.text}": {error}') from None


class _Evaluator(SimpleEval):  # type: ignore[misc]
    """Evaluates only the nodes that `parse` allows, and reads `a.b` as the key `b` of `a`."""

    def __init__(self, lookup: Lookup, used: dict[str, Json]) -> None:
        operators: dict[type, Callable[..., Any]] = {
            **{kind: _numeric(function) for kind, function in _ARITHMETIC.items()},
            **{kind: _ordered(function) for kind, function in _ORDER.items()},
            ast.USub: _numeric(operator.neg),
            ast.Not: lambda value: not _to_bool(value),
            ast.Eq: _equal,
            ast.NotEq: lambda left, right: not _equal(left, right),
            ast.In: _contains,
            ast.NotIn: lambda item, items: not _contains(item, items),
        }
        super().__init__(operators=operators, functions={}, names={})
        self._lookup, self._used = lookup, used
        self.nodes: dict[type, Any] = {
            kind: function for kind, function in self.nodes.items() if kind in _ALLOWED
        }
        self.nodes |= dict.fromkeys([ast.Name, ast.Attribute, ast.Subscript], self._field)
        self.nodes |= dict.fromkeys([ast.List, ast.Tuple], self._list)
        self.nodes[ast.BoolOp] = self._and_or

    def _field(self, node: ast.expr) -> Json:
        if isinstance(node, ast.Name) and node.id in _CONSTANTS:
            return _CONSTANTS[node.id]
        value = self._used[ast.unparse(node)] = self._read(node)
        return value

    def _read(self, node: ast.expr) -> Json:
        if isinstance(node, ast.Name):
            return self._lookup(node.id)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return self._eval(node)
        parent, owner = self._read(node.value), ast.unparse(node.value)
        key = node.attr if isinstance(node, ast.Attribute) else self._eval(node.slice)
        if isinstance(parent, dict) and isinstance(key, str):
            if key in parent:
                return parent[key]
            raise ConditionError(f"{ast.unparse(node)} is missing: {unknown('field', key, parent)}")
        if isinstance(parent, list) and type(key) is int and -len(parent) <= key < len(parent):
            return parent[key]
        raise ConditionError(f"{ast.unparse(node)} is missing, since {owner} is {_show(parent)}")

    def _list(self, node: ast.List | ast.Tuple) -> list[Json]:
        return [self._eval(item) for item in node.elts]

    def _and_or(self, node: ast.BoolOp) -> Json:
        for operand in node.values:
            value = self._eval(operand)
            if _to_bool(value) == isinstance(node.op, ast.Or):
                break
        return value


def _forbidden_syntax(node: ast.AST, depth: int = 0) -> str | None:
    if depth > MAX_DEPTH:
        return f"more than {MAX_DEPTH} levels"
    if isinstance(node, ast.Constant):
        return None if _is_json(node.value) else "that kind of value"
    if not isinstance(node, _ALLOWED):
        return _FORBIDDEN.get(type(node), "that kind of expression")
    problems = (_forbidden_syntax(child, depth + 1) for child in ast.iter_child_nodes(node))
    return next(filter(None, problems), None)


def _is_json(constant: object) -> bool:
    if isinstance(constant, str):
        return not re.search("[\ud800-\udfff]", constant)
    return constant is None or (isinstance(constant, int | float) and abs(constant) < _MAX_NUMBER)


def _path(node: ast.AST) -> list[str] | None:
    match node:
        case ast.Name(id=name):
            return [name]
        case (
            ast.Attribute(value=parent, attr=key)
            | ast.Subscript(value=parent, slice=ast.Constant(value=str(key)))
        ):
            return (start := _path(parent)) and [*start, key]
    return None


def _show(value: Json) -> str:
    return clip(encode(value).decode(), 60)


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)


def _is_numeric_text(value: Json) -> bool:
    """Whether `value` is a number as text, which is how a `Decimal` or a table's cell arrives."""
    return isinstance(value, str) and bool(_NUMERAL.fullmatch(value))


def _to_bool(value: Json) -> bool:
    # A spreadsheet's cells are text, and Python would treat even "false" and "0" as true.
    if isinstance(value, str) and value.strip().lower() in ("true", "false", "yes", "no", "0", "1"):
        raise ConditionError(
            f"{_show(value)} is text, not true or false. Compare it, or type it in input_schema."
        )
    return bool(value)


def _numeric(function: Callable[..., Json]) -> Callable[..., Json]:
    def apply(*operands: Json) -> Json:
        for operand in operands:
            if not _is_number(operand):
                raise ConditionError(f"arithmetic needs numbers, and {_show(operand)} is not one")
        if not abs(result := function(*operands)) < _MAX_NUMBER:
            raise ConditionError("the result is too large")
        return result

    return apply


def _ordered(function: Callable[[Json, Json], bool]) -> Callable[[Json, Json], bool]:
    def apply(left: Json, right: Json) -> bool:
        if _is_numeric_text(left) and _is_numeric_text(right):  # As text, "9" would follow "10".
            return function(Decimal(left), Decimal(right))
        both_text = isinstance(left, str) and isinstance(right, str)
        if not (both_text or (_is_number(left) and _is_number(right))):
            raise ConditionError(f"cannot compare {_show(left)} with {_show(right)}")
        return function(left, right)

    return apply


def _equal(left: Json, right: Json) -> bool:
    """`==`, which refuses to compare an object with a scalar: the author meant a field."""
    for first, other in ((left, right), (right, left)):
        if isinstance(first, dict) and isinstance(other, str | int | float):
            raise ConditionError(
                f"cannot compare {_show(first)} with {_show(other)}. Name a field."
            )
        _require_same_type(first, other)
    return bool(left == right)


def _require_same_type(text: Json, other: Json) -> None:
    """Refuse comparisons such as `"7" == 7`, which are always false and surprise the author."""
    is_boolean_text = isinstance(text, str) and text.lower() in ("true", "false")
    if (_is_numeric_text(text) and _is_number(other)) or (is_boolean_text and type(other) is bool):
        raise ConditionError(
            f"cannot compare {_show(text)} with {_show(other)}, since the first is text. "
            "Compare text with text, or declare the field's type."
        )


def _contains(item: Json, items: Json) -> bool:
    if not (isinstance(items, list) or (isinstance(items, str | dict) and isinstance(item, str))):
        raise ConditionError(f"cannot look for {_show(item)} in {_show(items)}")
    if item in items:
        return True
    for member in items if isinstance(items, list) else ():
        _require_same_type(item, member)
        _require_same_type(member, item)
    return False


def placeholders(template: Json) -> Iterator[Expression]:
    """Each `${...}` in the texts of a JSON value."""
    if isinstance(template, str):
        for escaped, text in _PLACEHOLDER.findall(template):
            if not escaped:
                yield Expression.parse(text)
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from placeholders(item)


def render(template: Json, lookup: Lookup) -> Json:
    """Fill in placeholders. A lone `${...}` keeps its value's type. `$${` stands for `${`."""
    if isinstance(template, dict):
        return {key: render(item, lookup) for key, item in template.items()}
    if isinstance(template, list):
        return [render(item, lookup) for item in template]
    if not isinstance(template, str):
        return template
    if (match := _PLACEHOLDER.fullmatch(template)) and not match[1]:
        return Expression.parse(match[2]).value(lookup)

    def value(found: re.Match[str]) -> str:
        return found[0][1:] if found[1] else as_text(Expression.parse(found[2]).value(lookup))

    # In one pass, so that a placeholder inside a value stays text.
    return _PLACEHOLDER.sub(value, template)


def _validate_template(template: Json) -> Json:
    list(placeholders(template))
    return template


Condition = Annotated[
    Expression, PlainValidator(Expression.parse, json_schema_input_type=str | bool)
]
Template = Annotated[Json, AfterValidator(_validate_template)]
TextTemplate = Annotated[str, AfterValidator(_validate_template)]
