"""The public names. Signatures are read from the source, which is the same on every Python."""

import ast
import inspect
import re
import sys
from functools import cache
from importlib import import_module

MODULES = ("", ".adapters", ".aps", ".bus", ".cluster", ".events", ".server", ".testing")
# Members that lack an underscore only because other modules of covey use them. No page names them.
INTERNAL = {
    "Blackboard": "__init__",
    "Context": "__init__",
    "Failure": "of",
    "Job": "__init__",
    "Memory": "__init__",
    "Message": "blocks encodings pieces without_thinking",
    "ModelAgent": "delegates_in inherits_model restored sampling skill_names team toolset traits",
    "UiAgent": "called kind options traits",
    "Options": "given known_keys of",
    "Pool": "serve sizing spec traits",
    "Remote": "address",
    "Request": "measured_tokens prefix_tokens provider_tools",
    "RunHandle": "__init__",
    "Strategy": "place pools share spec traits",
    "Target": "EXPANDED require_variables secrets variables",
    "Task": "build",
    "AgentCall": "kind",
    "ModelCall": "kind on_progress on_usage",
    "ToolCall": "decision kind scheduler target",
    "Workflow": "execute pattern spec spec_type traits validated",
}
_PROTOCOLS = ("__init__", "__call__", "__await__", "__enter__", "__aenter__")
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef


def lines():
    for module in (import_module(f"covey{each}") for each in MODULES):
        for name in sorted(module.__all__):
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))


def _described(name, value):
    if inspect.ismodule(value):
        yield f"module {name}"
    elif not getattr(value, "__module__", "").startswith("covey."):
        yield f"type {name}"
    elif inspect.isfunction(value):
        yield from _function(name, _definitions(value.__module__)[value.__name__], value.__module__)
    elif not inspect.isclass(value):
        call = dict(_members(type(value)))["__call__"]
        yield from (line.replace("__call__(self, ", f"{name}(") for line in call)
    else:
        ours = [each for each in value.__mro__ if each.__module__.startswith("covey.")]
        public = [each.__name__ for each in ours[1:] if each.__name__ in _exported()]
        yield f"class {name}" + f"({', '.join(public)})" * bool(public)
        # What it has from a public class is listed there.
        own = [each for each in ours if each is value or each.__name__ not in public]
        members = {key: text for each in reversed(own) for key, text in _members(each)}
        for key in " ".join(INTERNAL.get(each.__name__, "") for each in ours).split():
            members.pop(key, None)
        yield from (f"    {line}" for text in members.values() for line in text)


def _members(cls):
    """Fields keep their order, since they can be given by position."""
    definition = _definitions(cls.__module__).get(cls.__name__)
    body = definition.body if definition else []
    for node in body:
        if isinstance(node, ast.AnnAssign) and not re.match(r"_\w", node.target.id):
            yield node.target.id, [ast.unparse(node)]
    for node in sorted((each for each in body if isinstance(each, _FUNCTION)), key=_name):
        if not node.name.startswith("_") or node.name in _PROTOCOLS:
            yield node.name, [*_function(node.name, node, cls.__module__)]
        if node.name == "__init__":
            yield from ((name, [name]) for name in sorted(_attributes_set_by(node)))


def _attributes_set_by(function):
    return {
        node.attr
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if re.fullmatch(r"self\.[a-z]\w*", ast.unparse(node))
    }


def _function(name, node, module):
    marks = "".join(
        f"@{each} "
        for each in map(ast.unparse, node.decorator_list)
        if each in ("property", "cached_property", "classmethod", "staticmethod")
    ).replace("cached_", "")
    word = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    yield f"{marks}{word} {name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    rest = node.args.kwarg and node.args.kwarg.annotation
    if isinstance(rest, ast.Subscript) and ast.unparse(rest.value) == "Unpack":
        keywords = getattr(sys.modules[module], rest.slice.id)
        names = sorted(keywords.__required_keys__ | keywords.__optional_keys__)
        yield f"    **{node.args.kwarg.arg}: {', '.join(names)}"


@cache
def _definitions(module):
    """Of a function with overloads, the last, which is the real one."""
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, _FUNCTION | ast.ClassDef)}


@cache
def _exported():
    return {name for each in MODULES for name in import_module(f"covey{each}").__all__}


def _name(node):
    return node.name
