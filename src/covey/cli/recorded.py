"""Commands that make tests of recorded runs: `feedback`, `cases`, `replay` and `crashtest`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option, run_filters
from covey.cli.output import (
    EXIT_FAILED,
    command,
    counted,
    json_argument,
    located,
    note,
    print_json,
    print_text,
    printable,
    whoami,
)

if TYPE_CHECKING:
    from covey.cli.invocation import Invocation
    from covey.runtime.replay import Replay
    from covey.runtime.runtime import Runtime
    from covey.types.values import Json


@click.command(epilog="\b\nExample:\n  covey feedback 3f9c2a71b0de --bad --note 'Refunded twice'")
@click.argument("run")
@click.option("--good", is_flag=True, help="The run did what it should.")
@click.option("--bad", is_flag=True, help="The run did not do what it should.")
@click.option("--note", "text", default="", metavar="TEXT", help="What was wrong or right.")
@click.option("--expected", metavar="JSON", help="The result that the run should have had.")
@json_option
def feedback(
    run: str, good: bool, bad: bool, text: str, expected: str | None, as_json: bool
) -> None:
    """Say whether a run was good. `covey cases` turns that into a check."""
    if good == bad:
        raise click.UsageError("give either --good or --bad")
    wanted = json_argument(expected, "--expected")
    given = from_journal(
        lambda runtime: runtime.feedback(run, good=good, note=text, expected=wanted, by=whoami())
    )
    if as_json:
        print_json({"run": run} | given.to_json())
    note(f"Run {run} is {given.verdict}. Make it a case: {command('cases', '--from-runs', run)}")


@click.command(epilog="\b\nExample:\n  covey cases --from-runs --feedback bad >> cases.jsonl")
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option("--from-runs", is_flag=True, required=True, help="Make the cases from recorded runs.")
@run_filters
def cases(runs: tuple[str, ...], from_runs: bool, **filters: Any) -> None:
    """Print runs as cases for `covey eval`, in JSON Lines, oldest first.

    Evaluating such a case runs no real effect.
    """
    from covey.types.values import encode

    checks = {"expected", "unexpected", "expected_calls", "unexpected_calls"}

    async def write(runtime: "Runtime") -> Counter[bool]:
        has_checks, has_text = Counter[bool](), False
        for run in await _chosen_runs(runtime, runs, filters):
            case = await runtime.case(run)
            has_checks[not checks.isdisjoint(case)] += 1
            print_text(encode(case).decode())
            has_text |= any(isinstance(case.get(key), str) for key in ("expected", "unexpected"))
        if has_text:
            note("A model seldom repeats its words, so evaluate cases about text with --judge.")
        return has_checks

    has_checks = from_journal(write)
    note(f"{counted(has_checks.total(), 'case')}.")
    if has_checks[False]:
        note(f"{has_checks[False]} check only the status. Add `expect`, or evaluate with --judge.")


async def _chosen_runs(runtime: "Runtime", ids: tuple[str, ...], filters: Any) -> list[str]:
    """Oldest first, without active runs and those that are part of another run."""
    from covey.runtime.evaluation.from_runs import can_be_a_case
    from covey.runtime.runtime import config_of

    store, limit, chosen = config_of(runtime).store, filters["limit"], list[str]()
    for run in ids:
        await store.require(run)
    for info in await runtime.runs(
        *ids, **filters | {"labels": dict(filters["labels"]), "limit": None}
    ):
        if (
            info.status != "running"
            and (ends := await store.ends(info.run))
            and can_be_a_case(ends[0])
        ):
            if len(chosen) == limit > 0 and not ids:
                note(f"These are the newest {limit}. Use --limit 0 for all.")
                break
            chosen.append(info.run)
        elif ids:
            note(f"Run {info.run} is left out: it is running, or belongs to other runs.")
    return chosen[::-1]


@click.command(epilog="\b\nExamples:\n  covey replay 3f9c2a71b0de\n  covey replay --newer-than 1d")
@click.argument("runs", nargs=-1, metavar="[RUN|FILE]...")
@run_filters
@json_option
def replay(runs: tuple[str, ...], as_json: bool, **filters: Any) -> int:
    """Run today's agents against recorded runs, offline. Exits 1 if they would act differently.

    Give run ids, files from `covey export`, or filters.
    """
    from covey.cli.invocation import Invocation

    with Invocation() as invocation:
        sources = _sources(invocation, runs, filters)
        is_one = len(runs) == 1
        replays = [_replay(invocation, each, strict=is_one) for each in sources]
    changed = [each for each in replays if each.differences]
    if as_json:
        print_json(_replay_json(replays[0]) if is_one else [*map(_replay_json, replays)])
    elif is_one:
        unchanged = f"Run {replays[0].outcome.run} replays unchanged."
        print_text(printable("\n\n".join(replays[0].differences)) or unchanged)
    else:
        parts = ["\n".join([f"Run {each.outcome.run}:", *each.differences]) for each in changed]
        summary = f"{len(replays) - len(changed)} of {len(replays)} runs replay unchanged."
        print_text(printable("\n\n".join([*parts, summary])))
    return EXIT_FAILED if changed else 0


def _sources(invocation: "Invocation", runs: tuple[str, ...], filters: Any) -> list[str | Path]:
    context = click.get_current_context()
    given = [
        k for k in filters if context.get_parameter_source(k) != click.core.ParameterSource.DEFAULT
    ]
    if bool(runs) == bool(given):
        raise click.UsageError("give either runs and files, or filters such as --agent")
    if runs:
        return [*map(_file_or_id, runs)]
    chosen = invocation.wait(_chosen_runs(invocation.runtime, (), filters))
    if not chosen:  # A check of nothing must not pass.
        raise click.UsageError("no run matches these filters")
    return [*chosen]


def _file_or_id(typed: str) -> str | Path:
    return path if (path := located(typed)).is_file() else typed


def _replay(invocation: "Invocation", source: str | Path, *, strict: bool) -> "Replay":
    """Among several runs, one whose agent is gone counts as changed, and the others go on."""
    from covey.runtime.replay import Replay, recorded_events, replay
    from covey.types.errors import ConfigError
    from covey.types.outcome import Outcome

    events = invocation.wait(recorded_events(invocation.services.store, source))
    try:
        return invocation.quietly(replay(invocation.manager, events, None))
    except ConfigError as error:
        if strict:
            raise
        return Replay(Outcome(events[0].run, "failed"), [str(error)])


def _replay_json(replayed: "Replay") -> "Json":
    error = {"kind": "changed", "message": "\n\n".join(replayed.differences)}
    changed = {"status": "failed", "error": error} if replayed.differences else {}
    return replayed.outcome.to_json() | changed | {"differences": replayed.differences}


@click.command(epilog="\b\nExample:\n  covey crashtest 3f9c2a71b0de")
@click.argument("run", metavar="RUN|FILE")
@json_option
def crashtest(run: str, as_json: bool) -> int:
    """Resume a recorded run at every point, offline. Exits 1 if work would change or repeat."""
    from covey.cli.invocation import Invocation
    from covey.runtime.crashtest.resumes import crashtest
    from covey.runtime.replay import recorded_events

    source = _file_or_id(run)
    with Invocation() as invocation:
        events = invocation.wait(recorded_events(invocation.services.store, source))
        tested = invocation.quietly(crashtest(invocation.manager, events, None))
    count = len(tested.findings)
    if as_json:
        print_json(tested.to_json())
    else:
        found = counted(count, "problem") if count else "no problems"
        summary = f"Run {tested.run} was stopped and resumed at {tested.points} points: {found}."
        print_text(printable("\n\n".join([*map(str, tested.findings), *tested.notes, summary])))
    if any(each.kind != "write" for each in tested.findings):
        note("If you have changed this code since the run, record a new run and test that.")
    return EXIT_FAILED if count else 0


COMMANDS = (feedback, cases, replay, crashtest)
