"""Imports a project's Python files, so that they can also import each other."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from covey.types.errors import ConfigError, CoveyError
from covey.types.values import digest

# An attribute set on each module that a project imported. Its value is the project's folder.
_ORIGIN = "__covey_project__"
_FOLDERS = ("agents", "tools")
# The project folders that loading added to `sys.path`. Global, because `sys.path` is global.
_added: set[str] = set()


class Importer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ready = False
        self._modules: dict[Path, ModuleType] = {}

    def module(self, path: Path) -> ModuleType:
        """Run a file of `agents/` or `tools/`, unless that has been done already."""
        if path not in self._modules:
            self._modules[path] = self._imported(path)
        return self._modules[path]

    def _imported(self, path: Path) -> ModuleType:
        package = path.parent.name
        with self._importing(path.relative_to(self._folder).as_posix()):
            if "." not in path.stem and self._is_project_package(package):
                return importlib.import_module(f"{package}.{path.stem}")
            # The name is taken: `agents` is also the OpenAI Agents SDK.
            name = f"covey_project_{digest(str(path))}"
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None
            assert spec.loader is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module

    def find(self, reference: str) -> Any:
        """The object that `module:name` stands for."""
        module, _, name = reference.partition(":")
        path = self._folder.joinpath(*module.split(".")).with_suffix(".py")
        if path.parent.name in _FOLDERS and path.is_file():
            found = self.module(path)
        else:
            with self._importing(f"cannot import {module}"):
                found = importlib.import_module(module)
        try:
            return reduce(getattr, name.split("."), found)
        except AttributeError:
            raise ConfigError(f'{module} has nothing called "{name}"') from None

    def _is_project_package(self, package: str) -> bool:
        try:
            spec = importlib.util.find_spec(package)
        except ValueError:
            return False
        locations = list(spec.submodule_search_locations or ()) if spec else []
        return bool(locations) and Path(locations[0]) == self._folder / package

    @contextmanager
    def _importing(self, what: str) -> Iterator[None]:
        self._prepare()
        before = set(sys.modules)
        # Bytecode is matched to its source by the second, so a quick edit could go unnoticed.
        writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        # A module that this project lacks must not be imported from another project.
        others = [each for each in sys.path if each in _added and each != str(self._folder)]
        sys.path[:] = [each for each in sys.path if each not in others]
        try:
            yield
        except (Exception, SystemExit) as error:
            raise ConfigError(self._explained(error, what)) from error
        finally:
            sys.dont_write_bytecode = writes
            for name in sys.modules.keys() - before:
                if _is_found_in(name, self._folder):
                    setattr(sys.modules[name], _ORIGIN, self._folder)
            sys.path.extend(others)

    def _prepare(self) -> None:
        """Put the project on the path, and forget modules that would shadow its own."""
        if self._ready:
            return
        self._ready = True
        folder = str(self._folder)
        if not any(os.path.realpath(each) == folder for each in sys.path):
            _added.add(folder)
        others = [Path(each) for each in sys.path if each in _added and each != folder]
        # Check locations as well as `_ORIGIN`: a function may have imported a module after loading.
        stale = [name for name in list(sys.modules) if self._is_stale(name, others)]
        for name in stale:
            del sys.modules[name]
        sys.path[:] = [folder, *(each for each in sys.path if each != folder)]
        importlib.invalidate_caches()

    def _is_stale(self, name: str, others: list[Path]) -> bool:
        if origin := getattr(sys.modules[name], "__dict__", {}).get(_ORIGIN):
            return origin != self._folder or name.partition(".")[0] in _FOLDERS
        return any(_is_found_in(name, folder) for folder in others)

    def _explained(self, error: BaseException, what: str) -> str:
        places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, CoveyError):
            message = str(error)
        elif isinstance(error, SyntaxError):
            places.append((error.filename or "", error.lineno))
            message = f"SyntaxError: {error.msg}"
        elif isinstance(error, ModuleNotFoundError):
            message += ". Install it where covey is installed, or correct the name."
        for file, line in reversed(places):
            if Path(file).is_relative_to(self._folder) and "site-packages" not in file:
                return f"{Path(file).relative_to(self._folder).as_posix()}:{line}: {message}"
        return f"{what}: {message}"


def helper_files(folder: Path) -> list[Path]:
    """The imported modules of the project that a new `Importer` does not import again."""
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    prefix, reloaded = f"{folder}{os.sep}", tuple(f"{folder / each}{os.sep}" for each in _FOLDERS)
    return [
        Path(file)
        for file in files
        if isinstance(file, str) and file.startswith(prefix) and file.endswith(".py")
        if not file.startswith(reloaded) and "site-packages" not in file
    ]


def was_imported(path: Path) -> bool:
    modules = list(sys.modules.values())
    return any(getattr(each, "__dict__", {}).get("__file__") == str(path) for each in modules)


def _is_found_in(name: str, folder: Path) -> bool:
    """Whether a module was found through `folder`, and not in a virtual environment within it."""
    attributes = getattr(sys.modules[name], "__dict__", {})
    file, top = attributes.get("__file__"), f"{folder}{os.sep}{name.partition('.')[0]}"
    if isinstance(file, str):
        return file == f"{top}.py" or file.startswith(top + os.sep)
    spec = attributes.get("__spec__")  # A package without `__init__.py` has no file.
    is_package = getattr(spec, "submodule_search_locations", None) is not None
    return is_package and folder.joinpath(*name.split(".")).is_dir()
