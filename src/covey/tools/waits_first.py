"""Reads a tool's source to see whether it can have had an effect before it waits."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

_WAITS = {"approve", "ask", "sleep", "wait_for"}
_AWAITING = (ast.Await, ast.AsyncWith, ast.AsyncFor)
# What a question or a duration is commonly built with.
_PURE_FUNCTIONS = {"abs", "float", "int", "len", "max", "min", "round", "str", "sum", "timedelta"}
# `+=` changes a list in place.
_STATEMENTS_THAT_ACT = (
    ast.AugAssign,
    ast.Global,
    ast.Nonlocal,
    ast.With,
    ast.AsyncWith,
    ast.AsyncFor,
)


def waits_first(
    function: Callable[..., object], context_names: Collection[str], *, at_any_await: bool
) -> bool:
    """Whether the function waits, and until its last wait has effects only through `ctx`.

    False whenever that cannot be seen, as for a wait in a helper or behind a decorator. With
    `at_any_await`, each `await` counts as a wait, since any step can be suspended.
    """
    code: Any = getattr(function, "__code__", None)  # `getsource` would unwrap the function.
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    reader = _Reader(context_names, at_any_await)
    return (
        isinstance(definition, ast.AsyncFunctionDef)
        and reader.has_wait(definition)
        and not any(map(reader.passes_context_on, ast.walk(definition)))
        and not any(map(reader.may_act, reader.up_to_last_wait(definition.body)))
    )


@dataclass(frozen=True, slots=True)
class _Reader:
    context_names: Collection[str]
    at_any_await: bool

    def has_wait(self, node: ast.AST) -> bool:
        if self.at_any_await:
            return any(isinstance(each, _AWAITING) for each in ast.walk(node))
        return any(self._context_method(each) in _WAITS for each in ast.walk(node))

    def passes_context_on(self, node: ast.AST) -> bool:
        """Other code could then wait, at any later point."""
        called = node.func if isinstance(node, ast.Call) else None
        for child in ast.iter_child_nodes(node):
            match child:
                case ast.Name(name) if name in self.context_names:
                    if not isinstance(node, ast.Attribute):
                        return True
                case ast.Attribute(ast.Name(name), method) if name in self.context_names:
                    if method in _WAITS and child is not called:
                        return True
        return False

    def may_act(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name(name)):
                return name not in _PURE_FUNCTIONS
            case ast.Call():
                return self._context_method(node) is None
            case ast.Attribute(ctx=use) | ast.Subscript(ctx=use):
                return not isinstance(use, ast.Load)
        return isinstance(node, _STATEMENTS_THAT_ACT)

    def up_to_last_wait(self, statements: list[ast.stmt]) -> Iterator[ast.AST]:
        """All that can have run by then. That includes a loop's whole body."""
        waiting = [n for n, each in enumerate(statements) if self.has_wait(each)]
        if not waiting:
            return
        *earlier, last = statements[: waiting[-1] + 1]
        parts: list[ast.AST] = [*earlier]
        match last:
            case ast.If(test, body, others):
                parts.append(test)
                yield from (*self.up_to_last_wait(body), *self.up_to_last_wait(others))
            case ast.Try(body, handlers, [], []) if all(map(self._only_handles_errors, handlers)):
                yield from self.up_to_last_wait(body)
            case _:
                parts.append(last)
        yield from (node for part in parts for node in ast.walk(part))

    def _only_handles_errors(self, handler: ast.ExceptHandler) -> bool:
        """A suspension cancels the tool, so a handler of cancellations runs before the answer."""
        caught = ast.unparse(handler.type) if handler.type else "BaseException"
        return not (self.has_wait(handler) or "BaseException" in caught or "Cancelled" in caught)

    def _context_method(self, node: ast.AST) -> str | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), method)) if name in self.context_names:
                return method
        return None
