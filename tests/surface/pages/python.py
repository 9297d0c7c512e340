"""docs/python.md, from the public names' source, which is the same on every Python."""

import ast
import inspect
import re
import sys
from importlib import import_module
from itertools import pairwise
from pkgutil import resolve_name

from tests.surface.pages.markdown import UNDOCUMENTED, names, table
from tests.surface.python import _FUNCTION, INTERNAL, _definitions, _exported

MAX_WIDTH = 88


class Page:
    def __init__(self):
        self._explained = set()

    def describe(self, *paths):
        """A section for each name. `covey.aps.*` stands for all of a module's public names."""
        for path, value in _resolved(paths):
            yield f"### {path}"
            if inspect.isclass(value):
                yield from self._class(path, value)
            elif inspect.isfunction(value):
                node = _definitions(value.__module__)[value.__name__]
                yield from self._function(path, node, value.__module__)
            else:
                yield from self._function(path, *_members(type(value))["__call__"][:2])

    def summarise(self, *paths):
        """A row for each class."""
        rows = []
        for path, cls in _resolved(paths):
            fields = [key for key, (node, *_) in _members(cls).items() if _is_field(node)]
            rows.append((f"`{path.rpartition('.')[2]}`", _docstring(cls), names(fields)))
        yield table(("Class", "Meaning", "Fields"), rows)

    def _class(self, path, cls):
        members = _members(cls)
        yield _docstring(cls)
        if constructor := members.pop("__init__", None):
            yield from self._function(path, *constructor[:2], is_constructor=True)
        public = {key: each for key, each in members.items() if not key.startswith("_")}
        rows = [_field(key, node, doc) for key, (node, _, doc) in public.items() if _is_field(node)]
        yield table(("Attribute", "Type", "Default", "Meaning"), rows)
        for key, (node, module, doc) in public.items():
            if doc and not _is_field(node):
                yield f"#### {cls.__name__}.{key}"
                yield from self._function(key, node, module)

    def _function(self, name, node, module, *, is_constructor=False):
        yield f"```py\n{_signature(name, node, is_constructor)}\n```"
        yield ast.get_docstring(node) or ("" if is_constructor else UNDOCUMENTED)
        rest = node.args.kwarg and node.args.kwarg.annotation
        if isinstance(rest, ast.Subscript) and ast.unparse(rest.value) == "Unpack":
            yield from self._keywords(getattr(sys.modules[module], rest.slice.id))

    def _keywords(self, options):
        """A keyword is explained where it first appears, and only named after that."""
        rows, others = [], []
        for key, doc in _keys_of(options):
            if doc and (key, doc) not in self._explained:
                self._explained.add((key, doc))
                rows.append((f"`{key}`", doc))
            else:
                others.append(key)
        yield table(("Keyword", "Meaning"), rows)
        yield others and f"{'Other keywords' if rows else 'Keywords'}: {names(others)}."


def _resolved(paths):
    for path in paths:
        module, _, name = path.rpartition(".")
        for each in import_module(module).__all__ if name == "*" else [name]:
            yield f"{module}.{each}", resolve_name(f"{module}:{each}")


def _docstring(cls):
    return ast.get_docstring(_definitions(cls.__module__)[cls.__name__]) or UNDOCUMENTED


def _body(cls):
    """Each member's name, node and docstring. A field's docstring is the string after it."""
    definition = _definitions(cls.__module__).get(cls.__name__)
    for node, after in pairwise([*(definition.body if definition else ()), None]):
        if isinstance(node, _FUNCTION):
            yield node.name, node, ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id, node, after.value.value if isinstance(after, ast.Expr) else None


def _members(cls):
    """Without what a public base class has, since that class has a section of its own."""
    ours = [each for each in reversed(cls.__mro__) if each.__module__.startswith("covey.")]
    hidden = " ".join(INTERNAL.get(each.__name__, "") for each in ours).split()
    return {
        key: (node, each.__module__, doc)
        for each in ours
        if each is cls or each.__name__ not in _exported()
        for key, node, doc in _body(each)
        if key not in hidden
    }


def _keys_of(options):
    """A `TypedDict` does not keep its bases on Python 3.11, so they are read from the source."""
    for base in _definitions(options.__module__)[options.__name__].bases:
        if base.id != "TypedDict":
            yield from _keys_of(getattr(sys.modules[options.__module__], base.id))
    yield from ((key, doc) for key, _, doc in _body(options))


def _is_field(node):
    return isinstance(node, ast.AnnAssign) or any(
        ast.unparse(each).endswith("property") for each in node.decorator_list
    )


def _field(key, node, doc):
    if isinstance(node, _FUNCTION):
        return f"`{key}`", f"`{_type(node.returns)}`", "", doc or ""
    default = node.value
    if isinstance(default, ast.Call) and ast.unparse(default.func).lower() == "field":
        default = next((each.value for each in default.keywords if each.arg == "default"), None)
    shown = ast.unparse(default) if default else ""
    is_literal = shown and not re.search(r"\w\(|^[A-Z]+$", shown)
    return f"`{key}`", f"`{_type(node.annotation)}`", f"`{shown}`" * bool(is_literal), doc or ""


def _type(node):
    """Without quotes, validators, and the marks that only type checkers need."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([inner, *_])):
            return _type(inner)
        case ast.Subscript(ast.Name("ClassVar" | "SkipJsonSchema"), inner):
            return _type(inner)
        case ast.BinOp(left, _, right):
            return f"{_type(left)} | {_type(right)}"
    return ast.unparse(node).replace("builtins.", "").replace("T_co", "T")


def _signature(name, node, is_constructor):
    def parameter(each, default=None, stars=""):
        typed = f": {_type(each.annotation)}" if each.annotation and stars != "**" else ""
        return f"{stars}{each.arg}{typed}" + (f" = {ast.unparse(default)}" if default else "")

    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    words = list(map(parameter, positional, defaults))
    if given.posonlyargs:
        words.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        words.append(parameter(given.vararg, stars="*") if given.vararg else "*")
    words += map(parameter, given.kwonlyargs, given.kw_defaults)
    words += [parameter(given.kwarg, stars="**")] if given.kwarg else []
    words = words[1:] if words[:1] in (["self"], ["cls"]) else words
    start = "async " * isinstance(node, ast.AsyncFunctionDef) + f"{name}("
    end = ")" if is_constructor else f") -> {_type(node.returns)}"
    line = start + ", ".join(words) + end
    if len(line) > MAX_WIDTH:
        line = "\n".join([start, *(f"    {word}," for word in words), end])
    return "".join(f"@{each.id}\n" for each in node.decorator_list if _is_classmethod(each)) + line


def _is_classmethod(decorator):
    return ast.unparse(decorator) == "classmethod"
