"""Helpers shared by the adapters for vendors' SDKs."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from covey.types.errors import ConfigError
from covey.types.secrets import Secrets


def import_sdk(module: str, package: str) -> Any:
    """Import an optional SDK. Call this while the adapter is built, which is off the event loop."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(f"{error}. Install it with: pip install {package}") from error


def variables_with_prefix(env: Mapping[str, str], *prefixes: str) -> dict[str, str]:
    """The variables with these prefixes, so that a program does not get the whole `.env`."""
    return {name: value for name, value in env.items() if name.startswith(prefixes)}


def register_credentials(env: Mapping[str, str], secrets: Secrets) -> None:
    for name, value in env.items():
        if name.endswith(("_KEY", "_TOKEN", "_SECRET")):
            secrets.add(value)
