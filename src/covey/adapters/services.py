"""What the adapters of makers' SDKs have in common."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from covey.adapters.job import Job
from covey.core.errors import ConfigError, CoveyError
from covey.core.messages import File


def imported(module: str, package: str) -> Any:
    """Call this while the adapter is built, which is off the event loop."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(f"{error}. Install it with: pip install {package}") from error


def images(job: Job) -> list[File]:
    """For a program that takes no PDF, which must not be dropped in silence."""
    media = [file for file in job.task.files if file.is_media]
    for file in media:
        if not file.is_image:
            problem = f'"{job.ctx.agent}" cannot read {file.name}. Attach text or images.'
            raise CoveyError(problem, kind="input")
    return media


def variables(env: Mapping[str, str], *prefixes: str) -> dict[str, str]:
    """A program gets its own part of the project's `.env`, and not the rest."""
    return {name: value for name, value in env.items() if name.startswith(prefixes)}


def secrets_in(env: Mapping[str, str]) -> list[str]:
    return [value for name, value in env.items() if name.endswith(("_KEY", "_TOKEN", "_SECRET"))]
