"""Commands for runs that last: signals, timers, triggers and undo."""

from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import click

from covey.cli.options import given_options, json_option, resume_options
from covey.cli.output import (
    EXIT_FAILED,
    command,
    json_argument,
    note,
    print_json,
    print_table,
    print_text,
    whoami,
)

if TYPE_CHECKING:
    from covey.types.values import Json

_QUIET = {"verbose": False, "yes": False}


@click.command(epilog='\b\nExample:\n  covey signal order-7 signed --data \'{"by": "u7"}\' --id d1')
@click.argument("run")
@click.argument("name")
@click.option("--data", metavar="JSON", help="What `wait_for` returns.")
@click.option("--id", metavar="ID", help="A second signal of this name and id is ignored.")
@click.option(
    "--by",
    default=whoami,
    metavar="WHO",
    help="Who sends the signal, for the audit trail. Default: your login name.",
)
@click.option("--no-resume", is_flag=True, help="Only record the signal.")
@resume_options
def signal(
    run: str, name: str, data: str | None, id: str | None, by: str, no_resume: bool, **options: Any
) -> int:
    """Send a run a signal, and continue the run."""
    from covey.cli.invocation import Invocation

    if no_resume and (options["yes"] or any(given_options(options).values())):
        raise click.UsageError("--no-resume runs nothing, so give the run's flags to covey resume")
    given = json_argument(data, "--data")
    with Invocation(options) as invocation:
        waits = invocation.wait(invocation.services.store.open_waits([run]))[run]
        awaited = [each.name for each in waits if each.kind == "signal"]
        if name not in awaited and (close := get_close_matches(name, awaited, n=1)):
            note(f'warning: run {run} waits for the signal "{close[0]}", not for "{name}".')
        sending = invocation.runtime.signal(
            run, name, given, id=id, by=by, resume=not no_resume, **given_options(options)
        )
        if not no_resume:
            return invocation.finish(sending)
        outcome = invocation.wait(sending)
    if options["as_json"]:
        print_json(outcome.to_json())
    note(f"Recorded. Go on with: {command('resume', outcome.run)}")
    return 0


@click.command(epilog="\b\nExample:\n  covey tick --json")
@json_option
def tick(as_json: bool) -> int:
    """Fire the due schedules, wake the due runs and send the due notifications. Then exit.

    For a crontab, every minute. Exits 1 if one of those runs failed.
    """
    from covey.cli.invocation import Invocation

    with Invocation(_QUIET, shows_progress=False) as invocation:
        outcomes = invocation.execute(invocation.runtime.tick())
    if as_json:
        print_json([outcome.to_json() for outcome in outcomes])
    elif outcomes:  # Silent otherwise, since cron mails any output.
        print_text("\n".join(f"{each.run} {each.status}" for each in outcomes))
    if invocation.signal:
        return 128 + invocation.signal
    return EXIT_FAILED if any(each.status == "failed" for each in outcomes) else 0


@click.command(epilog="\b\nExample:\n  covey triggers --json")
@click.option("--secret", is_flag=True, help="Print the default secret that signs notifications.")
@json_option
def triggers(secret: bool, as_json: bool) -> None:
    """List the schedules and webhooks, with their last and next firing."""
    from covey.cli.invocation import from_journal
    from covey.runtime.notifier import default_secret
    from covey.runtime.runtime import config_of

    if secret:
        found = from_journal(lambda runtime: default_secret(config_of(runtime).store))
        return print_json({"secret": found}) if as_json else print_text(found)
    listed = from_journal(lambda runtime: runtime.triggers())
    if as_json:
        print_json(listed)
    elif listed:
        header = ("NAME", "WHEN", "DOES", "LAST (UTC)", "LAST RUN", "SKIPPED", "NEXT (UTC)")
        print_table(header, [*map(_trigger_row, listed)])
    else:
        note("covey.yaml has no triggers.")
    unsent = from_journal(lambda runtime: config_of(runtime).store.notifications.counts())
    return note(f"Notifications not yet delivered: {sum(unsent.values())}") if unsent else None


def _trigger_row(trigger: "Json") -> tuple[str, ...]:
    last, skipped, following = (
        (trigger[key] or "")[:16].replace("T", " ") for key in ("last", "last_skipped", "next")
    )
    hook = f"POST /hooks/{trigger['name']} ({trigger['webhook']})"
    when = f"{trigger['cron']} {trigger['timezone']}" if trigger["cron"] else hook
    does = f"run {trigger['run']}" if trigger["run"] else f"signal {trigger['signal']}"
    return trigger["name"], when, does, last, trigger["last_run"] or "", skipped, following


@click.command(epilog="\b\nExample:\n  covey undo order-7 --dry-run")
@click.argument("run")
@click.option("--to", metavar="STEP", help="Undo only this step and the later ones.")
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@json_option
def undo(run: str, to: str | None, dry_run: bool, as_json: bool) -> int:
    """End a run for good, and undo its effects and its changes to files."""
    from covey.cli.invocation import Invocation, from_journal

    if dry_run:
        plan = from_journal(lambda runtime: runtime.undo(run, to=to, dry_run=True))
        print_json(plan) if as_json else print_effects(plan)
        return 0
    with Invocation(_QUIET | {"as_json": as_json}) as invocation:
        outcome = invocation.execute(invocation.runtime.undo(run, to=to, by=whoami()))
        if as_json:
            print_json(outcome.to_json())
        elif outcome.status == "completed":
            print_effects(outcome.result)
            if any(e.get("files") and e["status"] == "undone" for e in outcome.result):
                note(f"To reverse this undo of the files: {command('undo', outcome.run)}")
        invocation.explain(outcome)
        return invocation.exit_code(outcome)


@click.command(epilog="\b\nExample:\n  covey diff 3f9c2a71b0de")
@click.argument("run")
@json_option
def diff(run: str, as_json: bool) -> None:
    """Print what a run has changed in the workspace, as a patch."""
    from covey.cli.invocation import from_journal

    patch = from_journal(lambda runtime: runtime.diff(run))
    if as_json:
        print_json({"run": run, "diff": patch})
    elif patch:
        print_text(patch.removesuffix("\n"))
    else:
        note("The run has changed no file.")


def print_effects(effects: list["Json"]) -> None:
    from covey.types.values import clip

    if not effects:
        return note("The run has had no effects.")
    rows = [
        (
            e["step"],
            clip(" ".join([e["undo"] or "", *e.get("files", ())]), 80),
            e["status"].replace("_", " "),
            e["run"],
        )
        for e in effects
    ]
    return print_table(("STEP", "UNDO", "STATUS", "RUN"), rows)


COMMANDS = (signal, tick, triggers, undo, diff)
