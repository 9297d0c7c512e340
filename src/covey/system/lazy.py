"""Imports a package's public names on first use, so that `covey --help` loads next to nothing."""

from importlib import import_module
from typing import Any

from covey.system.collector import importing


def export_lazily(package: dict[str, Any], names_by_module: dict[str, str]) -> None:
    """Define `__all__`, `__getattr__` and `__dir__` in `package`, which is its `globals()`.

    Modules are relative to the package, and their names are separated by spaces. The names under
    "" are submodules.
    """
    own = package["__name__"]
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}

    def get(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {own!r} has no attribute {name!r}")
        with importing():
            module = import_module(f"{own}.{modules[name] or name}")
        package[name] = getattr(module, name) if modules[name] else module
        return package[name]

    names = sorted(modules)
    package.update(__all__=names, __getattr__=get, __dir__=lambda: names)
