"""Flags that several commands share."""

import os
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import click

from covey.cli.output import located, whoami

F = TypeVar("F", bound=Callable[..., Any])


def _dollars(text: str) -> Decimal:
    try:
        amount = Decimal(text.strip().removeprefix("$"))
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or amount < 0:
        raise ValueError(f'"{text}" is not an amount of dollars, such as 2 or 0.50')
    return amount


def age(text: str) -> timedelta:
    from covey.types.durations import parse_age

    return parse_age(text)


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError(f'"{text}" should be KEY=VALUE')
    return key, value


def _encoding(text: str) -> str:
    from covey.types.text import codec_name

    return codec_name(text)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
workspace_option = click.option(
    "--workspace", metavar="DIR", help="Where file tools work. Default: the project."
)
folder_options = together(
    click.option("--working-dir", metavar="DIR", help="The project. The same as -C."),
    workspace_option,
)
search_limit_option = click.option(
    "--limit",
    type=click.IntRange(1),
    default=5,
    metavar="N",
    help="The most results to list. Default: 5.",
)
value_argument = together(
    click.argument("value"),
    click.option("--text", is_flag=True, help="Take VALUE as text, even if it reads as JSON."),
)


def value_of(written: str, *, text: bool) -> Any:
    """Parse a `value_argument`. A malformed JSON object or array is an error, not text."""
    from covey.cli.stdin import read_piped
    from covey.project.source import parse_json
    from covey.types.errors import ConfigError
    from covey.types.limits import Limits

    if written == "-":
        written = (read_piped(Limits().input_bytes, needed=True) or "").removesuffix("\n")
    try:
        return written if text or not written.strip() else parse_json(written, "VALUE").value
    except ConfigError as error:
        if written.lstrip().startswith(("{", "[")):
            raise ConfigError(f"{error} To store it as text, pass --text.") from None
        return written


def enter_folder(working_dir: str | None, workspace: str | None) -> str | None:
    """Apply `folder_options`. Returns the workspace, resolved before the folder changes."""
    from covey.runtime.config import directory

    workspace = workspace and str(directory(workspace))
    os.chdir(directory(working_dir or "."))
    return workspace


def by_option(who: str) -> Callable[[F], F]:
    help = f"{who}, for the audit trail. Default: your login name."
    return click.option("--by", default=whoami, metavar="WHO", help=help)


def label_option(help: str) -> Callable[[F], F]:
    return click.option(
        "--label", "labels", type=_label, multiple=True, metavar="KEY=VALUE", help=help
    )


def encoding_option(help: str) -> Callable[[F], F]:
    return click.option("--encoding", type=_encoding, metavar="NAME", help=help)


format_options = together(
    encoding_option("The encoding of the rows or cases, such as cp1252. Default: UTF-8."),
    click.option(
        "--decimal",
        type=click.Choice([".", ",", "point", "comma"]),
        metavar="MARK",
        help="The decimal mark in the rows or cases: point (.) or comma (,).",
    ),
    click.option(
        "--date-order",
        type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False),
        metavar="ORDER",
        help="The order of dates in the rows or cases: dmy, mdy or ymd.",
    ),
)
model_option = click.option(
    "--model", metavar="PROVIDER/MODEL", help="Use this model for every agent."
)
limit_options = together(
    click.option(
        "--budget-usd", type=_dollars, metavar="N", help="Cap the run's total cost, in dollars."
    ),
    click.option(
        "--budget-tokens", type=click.IntRange(0), metavar="N", help="Cap the run's total tokens."
    ),
    click.option(
        "--iterations",
        type=click.IntRange(1),
        metavar="N",
        help="Cap the model turns of each agent.",
    ),
    click.option(
        "--depth", type=click.IntRange(0), metavar="N", help="Cap the levels of nested agents."
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="Cap the running time.",
    ),
    click.option(
        "--reject-if",
        metavar="CONDITION",
        help="End the run as rejected, and exit 4, if its result meets this condition.",
    ),
    workspace_option,
    click.option(
        "-y", "--yes", is_flag=True, help="Approve requests without asking, within the policy."
    ),
    click.option("-v", "--verbose", is_flag=True, help="Log each model call, and show thinking."),
)
terms_options = together(model_option, limit_options)
detach_option = click.option(
    "--detach", is_flag=True, help="On a cluster: print the run's id, and exit 0 without waiting."
)
resume_options = together(terms_options, detach_option, json_option)

run_options = together(
    click.option(
        "--input",
        "input_file",
        metavar="FILE",
        help="Data for the task: JSON, or YAML in a .yaml or .yml file. - reads JSON from stdin.",
    ),
    click.option(
        "--file", "files", multiple=True, metavar="FILE", help="Attach text, an image or a PDF."
    ),
    click.option(
        "--stdin", "wait_for_stdin", is_flag=True, help="Wait for piped text that is slow to begin."
    ),
    encoding_option("The encoding of --input, --file and stdin, such as cp1252. Default: UTF-8."),
    click.option(
        "--id",
        metavar="RUN",
        help="Name the run. If the run exists, resume it or print its outcome again.",
    ),
    click.option("--session", metavar="ID", help="Continue this conversation."),
    click.option("--user", help="The user whom the run and its conversation belong to."),
    click.option("--correlation-id", metavar="ID", help="Put the run in the trace of this id."),
    label_option("Label the run."),
    resume_options,
)


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    """The flags of `terms_options` as keywords of `Runtime.run` and `Runtime.resume`."""
    budget = {"usd": options["budget_usd"], "tokens": options["budget_tokens"]}
    limits = {key: options[key] for key in ("iterations", "depth", "timeout")}
    return {
        "model": options["model"],
        "reject_if": options["reject_if"],
        "workspace": options["workspace"] and located(options["workspace"]),
        "budget": {key: value for key, value in budget.items() if value is not None},
        "limits": {key: value for key, value in limits.items() if value is not None},
    }


def refuse_run_flags(options: dict[str, Any]) -> None:
    """With --no-resume, the flags of `terms_options` would be silently ignored."""
    if options["yes"] or any(given_options(options).values()):
        raise click.UsageError("--no-resume runs nothing, so give the run's flags to covey resume")


run_filters = together(
    click.option(
        "--status", multiple=True, help="Only runs with this status, such as waiting or failed."
    ),
    click.option("--agent", metavar="NAME", help="Only runs of this agent or workflow."),
    click.option("--user", help="Only this user's runs."),
    click.option("--session", metavar="ID", help="Only turns of this conversation."),
    label_option("Only runs with this label."),
    click.option(
        "--feedback",
        type=click.Choice(["good", "bad", "any"]),
        help="Only runs with this feedback, which includes approvers' corrections and rejections.",
    ),
    click.option(
        "--older-than",
        type=age,
        metavar="AGE",
        help="Only runs last active more than AGE ago, such as 7d.",
    ),
    click.option(
        "--newer-than", type=age, metavar="AGE", help="Only runs active within AGE, such as 2h."
    ),
    click.option(
        "--limit",
        type=click.IntRange(0),
        default=100,
        metavar="N",
        help="Only the newest N runs. Default: 100. 0 means all.",
    ),
)
