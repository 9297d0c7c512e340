"""Commands that make many runs: `batch` and `eval`."""

from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.cli.options import (
    detach_option,
    format_options,
    given_options,
    json_option,
    label_option,
    limit_options,
    model_option,
    together,
)
from covey.cli.output import located

if TYPE_CHECKING:
    from covey.cli.invocation import Invocation


def _rate(text: str) -> float:
    try:
        rate = Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= rate <= 1:
            return float(rate)
    except InvalidOperation:
        pass
    raise ValueError(f'"{text}" is not a rate from 0 to 1, such as 0.9 or 90%')


_shared_options = together(
    click.option(
        "--id", metavar="RUN", help="Name the batch or evaluation. If it exists, resume it."
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 10_000),
        metavar="N",
        help="Runs at once. Default: 8, or for a pool, its capacity.",
    ),
    format_options,
    label_option("Label every run."),
    limit_options,
    json_option,
)


@click.command(
    epilog="\b\nExample:\n  covey batch loan applications.csv --key id --out decisions.csv"
)
@click.argument("name")
@click.argument("file")
@click.option(
    "--key", metavar="COLUMN", help="The column that identifies a row. Default: the row's number."
)
@click.option(
    "--out",
    metavar="FILE",
    help="Where to write the results: JSON Lines, .csv or .tsv. Default: stdout.",
)
@click.option("--prompt", default="", help="A prompt for every row.")
@model_option
@detach_option
@_shared_options
def batch(
    name: str, file: str, key: str | None, out: str | None, prompt: str, **options: Any
) -> int:
    """Run an agent or a workflow on each row of a CSV, TSV or JSON Lines file.

    A budget caps the whole batch. Limits and --reject-if are for each row.
    """
    from covey.cli.batch_report import finish_batch
    from covey.cli.invocation import Invocation
    from covey.execution.run_state import RunState
    from covey.runtime.batch import agent as batch
    from covey.runtime.batch.child_runs import parent_command
    from covey.runtime.batch.results import check_writable
    from covey.runtime.checks.preflight import preflight

    batch_options = _batch_options(file, options)
    if out is not None:
        if Path(out).resolve() == Path(batch_options["file"]):
            raise click.UsageError("--out would overwrite the file of rows")
        check_writable(Path(out), out)
        batch_options["out"] = str(Path(out).resolve())
    with Invocation(options) as invocation:
        invocation.prepare_for_batch()
        name = invocation.agent_for(name)
        batch_options |= _file_format(invocation, options)
        given = _run_options(options) | {"input": {"agent": name, "key": key}}
        command = parent_command(invocation.services, batch.NAME, prompt, batch_options, given)
        preflight(invocation.services, invocation.services.agent(name), command.terms)
        return finish_batch(invocation, command, RunState([command.started]))


@click.command("eval", epilog="\b\nExample:\n  covey eval loan loan-parallel --cases cases.jsonl")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option(
    "--cases", required=True, metavar="FILE", help="The cases, as JSON Lines, YAML or CSV."
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="PROVIDER/MODEL",
    help="Run each NAME on this model.",
)
@click.option(
    "--expect", metavar="CONDITION", help="A case passes if its result meets this condition."
)
@click.option("--judge", metavar="AGENT", help="A case passes if this agent says so.")
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=1, metavar="N", help="Run each case N times."
)
@click.option(
    "--tools",
    type=click.Choice(["recorded", "live"]),
    help="recorded: no case runs a real effect. live: even cases from runs do.",
)
@click.option(
    "--fail-under",
    type=_rate,
    metavar="RATE",
    help="Exit 1 if the pass rate is below RATE, such as 0.9 or 90%.",
)
@click.option(
    "--baseline",
    metavar="FILE",
    help="Exit 1 if the results are clearly worse than this earlier --json output.",
)
@click.option("--junit", metavar="FILE", help="Write the results as JUnit XML.")
@click.option("--markdown", metavar="FILE", help="Write a summary in Markdown.")
@_shared_options
def evaluate(
    names: tuple[str, ...],
    cases: str,
    models: tuple[str, ...],
    expect: str | None,
    judge: str | None,
    **options: Any,
) -> int:
    """Compare agents, workflows or models on the same cases: pass rate, cost and time.

    A budget caps the whole evaluation. Limits are for each case.
    """
    from covey.cli.evaluation_report import finish_evaluation, report_options
    from covey.cli.invocation import Invocation
    from covey.runtime.evaluation.plan import EvaluationPlan, evaluation_command

    own = _batch_options(cases, options) | report_options(options, located(cases))
    with Invocation(options) as invocation:
        agents = [*dict.fromkeys(map(invocation.services.registry.entry, names))]
        more = {key: options[key] for key in ("repeat", "tools")}
        plan = EvaluationPlan(agents, [*dict.fromkeys(models)], expect, judge, **more)
        invocation.prepare_for_batch()
        own |= _file_format(invocation, options)
        given = _run_options(options | {"model": None})
        command = evaluation_command(invocation.services, plan, own["file"], own, given)
        return finish_evaluation(invocation, command, own)


def _batch_options(file: str, options: dict[str, Any]) -> dict[str, Any]:
    batch_options = {"file": str(located(file).resolve()), "concurrency": options["concurrency"]}
    return {key: value for key, value in batch_options.items() if value is not None}


def _file_format(invocation: "Invocation", options: dict[str, Any]) -> dict[str, str]:
    """The file format stored with this run id, overridden by any flags that were given."""
    from covey.runtime.batch.file_format import FileFormat

    run = options["id"]
    stored = invocation.recorded_state(run).terms.options if invocation.has_run(run) else {}
    return FileFormat.of(stored).given() | FileFormat.of(options).given()


def _run_options(options: dict[str, Any]) -> Any:
    return {"id": options["id"], "labels": dict(options["labels"]), **given_options(options)}


COMMANDS = (batch, evaluate)
