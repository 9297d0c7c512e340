"""`triggers` and `notify`: what starts or signals runs, and who is told about runs."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Literal, Self, TypeAlias
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from covey.models.settings import KeyVariable
from covey.types.schema import Options, invalid, one_or_more
from covey.types.values import digest
from covey.types.variables import VARIABLE, expanded
from covey.workflows.expression import Template, TextTemplate, placeholders
from covey.workflows.waiting import SignalName

Cause: TypeAlias = Literal["approval", "completed", "failed", "rejected", "cancelled"]
TriggerName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)]


def _cron(expression: str) -> str:
    from cronsim import CronSim, CronSimError

    try:
        if next(CronSim(expression, datetime.now(UTC)), None) is None:
            raise ValueError("is never due")
    except CronSimError as error:
        raise ValueError(f'should be a cron expression such as "0 2 * * *" ({error})') from None
    return expression


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise ValueError("should be a time zone such as Europe/Berlin") from None
    return name


class Webhook(Options):
    scheme: Literal["standard", "github", "stripe"]
    """How the sender signs its requests. `standard` is Standard Webhooks."""
    secret_env: KeyVariable
    """The name of the environment variable that holds the signing secret."""


class SignalTarget(Options):
    run: TextTemplate
    """The id of the run to signal, such as `order-${body.order}`."""
    name: SignalName
    """The signal's name. Its data is the request's body."""


class Trigger(Options):
    """Has `cron` or `webhook`, and `run` or `signal`."""

    cron: Annotated[str, AfterValidator(_cron)] | None = None
    """When to start the run, as a cron expression."""
    timezone: Annotated[str, AfterValidator(_time_zone)] | None = None
    """The time zone of `cron`. The default is UTC."""
    missed: Literal["latest", "all", "skip"] = "latest"
    """Which missed times start a run, after a period in which no process woke runs."""
    overlap: Literal["skip", "wait", "allow"] = "skip"
    """What happens if the schedule is due while its previous run is unfinished."""
    webhook: Webhook | None = None
    """Accept signed requests at `POST /hooks/NAME`."""
    run: str | None = None
    """The agent or workflow to start."""
    id: TextTemplate | None = None
    """For a webhook, the new run's id, such as `order-${body.order}`."""
    prompt: TextTemplate = ""
    """The new run's prompt."""
    input: Template = None
    """The new run's input. For a webhook, the default is the request's body."""
    signal: SignalTarget | None = None
    """For a webhook: send a signal to a run, and start none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.cron is None) == (self.webhook is None):
            raise ValueError("should have either cron or webhook")
        if (self.run is None) == (self.signal is None):
            raise ValueError("should have either run or signal")
        unused = dict.fromkeys(("id", "signal"), "webhook") if self.cron else {}
        unused |= dict.fromkeys(("timezone", "missed", "overlap"), "cron") if self.webhook else {}
        unused |= dict.fromkeys(("id", "prompt", "input"), "run") if self.signal else {}
        if found := sorted(self.model_fields_set & unused.keys()):
            raise invalid(((key,), f"goes only with {unused[key]}") for key in found)
        known = "due" if self.cron else "body"
        for each in placeholders(
            [self.id, self.prompt, self.input, self.signal and self.signal.run]
        ):
            if any(path[0] != known for path in each.paths()):
                raise ValueError(f'in "{each.text}": the only name here is {known}')
        return self


class NotifyTarget(Options):
    on: Annotated[
        list[Cause], BeforeValidator(one_or_more, json_schema_input_type=Cause | list[Cause])
    ] = Field(min_length=1)
    """What to report: a question for a person, or a run's ending with that status."""
    url: Annotated[str, Field(pattern=r"://|\$\{")]
    """An http(s) address, or any URL that Apprise takes. It may hold `${VAR}`."""
    secret_env: KeyVariable | None = None
    """The variable that holds the signing secret. By default, `covey triggers --secret` has it."""

    @property
    def key(self) -> str:
        """What the journal knows the target by. A variable in the URL can change freely."""
        return digest([self.url, self.secret_env])


def targets_by_cause(targets: Iterable[NotifyTarget]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for target in targets:
        for cause in target.on:
            found[cause] = list(dict.fromkeys([*found.get(cause, ()), target.key]))
    return found


def secrets_in(
    triggers: Iterable[Trigger], targets: Iterable[NotifyTarget], env: Mapping[str, str]
) -> Iterator[str | None]:
    """A URL from the environment counts too, since whoever has it can usually post to it."""
    yield from (env.get(each.webhook.secret_env) for each in triggers if each.webhook)
    for target in targets:
        yield env.get(target.secret_env or "")
        yield expanded(target.url, env) if VARIABLE.search(target.url) else None
