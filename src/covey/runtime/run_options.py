"""The keywords of `run` and `resume`, and the commands that they become."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from secrets import token_hex
from typing import Any, TypedDict

from covey.execution.protocols import ModelLike
from covey.execution.undo import UNDO_SUFFIX
from covey.runtime.amendments import Amendments
from covey.runtime.commands import Resume, Start
from covey.runtime.config import directory
from covey.runtime.options import PathLike
from covey.runtime.services import RuntimeServices, model_names
from covey.types import events as ev
from covey.types.errors import ConfigError, unknown
from covey.types.limits import Budget, BudgetLike, Limits, LimitsLike
from covey.types.task import FileLike, Task
from covey.types.values import encode, plain

RUN_ID = re.compile(r"\w[\w.:@+=-]{0,199}")
DEFAULT_MODEL = "default"
"""As a turn's `model`, this ends the choice of a model that an earlier turn made."""


class ResumeOptions(TypedDict, total=False):
    deps: Any
    """Passed to agents and tools as `ctx.deps`, and never stored."""
    budget: BudgetLike | None
    """Caps on the run's total, such as `{"usd": 2}`."""
    limits: LimitsLike | None
    """Limits on turns, depth and time, such as `{"iterations": 30}`."""
    model: ModelLike | None
    """Replaces the model of every agent. Later turns of the conversation keep this model."""
    workspace: PathLike | None
    """Where file tools work in this run."""
    reject_if: str | None
    """A condition on the result. If it holds the run ends `rejected`, with its result."""


class ChangeOptions(ResumeOptions, total=False):
    keep: Iterable[str]
    """Steps that keep their recorded input or result, although the code now gives other input."""
    keep_all: bool
    """Treat every changed step as if `keep` named it."""
    redo: Iterable[str]
    """Steps that run again, effects included."""


class RunOptions(ResumeOptions, total=False):
    input: object
    """Data for the task: any value that has a JSON form."""
    files: Iterable[FileLike]
    """Attachments: text, images or PDFs."""
    id: str | None
    """Makes the call idempotent: if the run exists, it is resumed, or its outcome returned."""
    session: str | None
    """The conversation that this run continues."""
    user: str | None
    """The user whom the run and its conversation belong to."""
    labels: Mapping[str, str] | None
    """Keys and values by which you can find the run later."""
    correlation_id: str | None
    """Runs with the same correlation id share a trace."""
    by: str | None
    """Who starts the run, for the audit trail."""


def resume_command(
    services: RuntimeServices, run: str, options: ResumeOptions, known: type = ResumeOptions
) -> Resume:
    if extra := options.keys() - known.__annotations__.keys():
        raise ConfigError(unknown("argument", min(extra), known.__annotations__))
    workspace = options.get("workspace")
    terms = ev.Terms(
        budget=_given(Budget, options.get("budget")),
        overrides=_given(Limits, options.get("limits")),
        model=model_names(options.get("model"), services.config),
        default_model=services.default_model(),
        workspace=str(directory(workspace)) if workspace else None,
        reject_if=_condition(options.get("reject_if")),
    )
    return Resume(id=run, terms=terms, deps=options.get("deps"))


def amended_command(services: RuntimeServices, run: str, options: ChangeOptions) -> Resume:
    """The command for `Runtime.resume`, the only call that can keep and redo steps."""
    command = resume_command(services, run, options, ChangeOptions)
    keep, redo = options.get("keep") or (), options.get("redo") or ()
    return replace(command, amendments=Amendments.of(keep, options.get("keep_all", False), redo))


def start_command(services: RuntimeServices, agent: str, prompt: str, options: RunOptions) -> Start:
    config = services.config
    if options.get("model") == DEFAULT_MODEL:
        options = {**options, "model": None}
    command = resume_command(services, run_id(options.get("id")), options, RunOptions)
    task = Task.build(config.secrets, prompt, options.get("input"), options.get("files", ()))
    limit = command.terms.overrides.get("input_bytes", config.settings.limits.input_bytes)
    if len(task.prompt.encode()) + (task.input is not None and len(encode(task.input))) > limit:
        raise ConfigError(
            f"the prompt and input are over the limit of {limit:,} bytes (limits.input_bytes)"
        )
    started = ev.RunStarted(
        run=command.id,
        seq=1,
        at=services.clock.now(),
        agent=agent,
        task=task.to_json(),
        terms=services.default_terms.amended(command.terms),
        has_deps=command.deps is not None,
        **plain(_identity(options)),
    )
    return Start(
        id=command.id, terms=command.terms, deps=command.deps, by=started.by, started=started
    )


def run_id(given: str | None) -> str:
    if given is None:
        return token_hex(6)
    if not isinstance(given, str) or not RUN_ID.fullmatch(given):
        raise ConfigError(
            f"{given!r} cannot be a run's id. Use up to 200 letters, digits and _ . : @ + = -"
        )
    if given.endswith(UNDO_SUFFIX):
        raise ConfigError(f'"{given}" cannot be a run\'s id: only undo runs end in {UNDO_SUFFIX}')
    return given


def _identity(options: RunOptions) -> dict[str, Any]:
    names = {key: options.get(key) for key in ("user", "session", "correlation_id", "by")}
    labels = dict(options.get("labels") or {})
    texts = [*labels, *labels.values(), *(each for each in names.values() if each is not None)]
    if wrong := [each for each in texts if not isinstance(each, str)]:
        raise ConfigError(f"user, session and labels should be text, and {wrong[0]!r} is not")
    return names | {"labels": labels}


def _condition(text: str | None) -> str | None:
    if text is None:
        return None
    from covey.workflows.expression import Expression

    try:
        return Expression.parse(text).text
    except ValueError as error:
        raise ConfigError(f"reject_if: {error}") from None


def _given(kind: type[Budget | Limits], options: Any) -> dict[str, Any]:
    if options is None:
        return {}
    return kind.of(options, kind.__name__.lower()).model_dump(mode="json", exclude_unset=True)
