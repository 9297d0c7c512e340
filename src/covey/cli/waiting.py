"""Commands for runs that last: signals, timers and triggers."""

from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import (
    by_option,
    given_options,
    json_option,
    refuse_run_flags,
    resume_options,
)
from covey.cli.output import (
    EXIT_FAILED,
    command,
    json_argument,
    note,
    print_json,
    print_table,
    print_text,
)

if TYPE_CHECKING:
    from covey.types.values import Json


@click.command(epilog='\b\nExample:\n  covey signal order-7 signed --data \'{"by": "u7"}\' --id d1')
@click.argument("run")
@click.argument("name")
@click.option("--data", metavar="JSON", help="What `wait_for` returns.")
@click.option("--id", metavar="ID", help="A second signal of this name and id is ignored.")
@by_option("Who sends the signal")
@click.option("--no-resume", is_flag=True, help="Only record the signal.")
@resume_options
def signal(
    run: str, name: str, data: str | None, id: str | None, by: str, no_resume: bool, **options: Any
) -> int:
    """Send a run a signal, and continue the run."""
    from covey.cli.invocation import Invocation

    if no_resume:
        refuse_run_flags(options)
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

    with Invocation(shows_progress=False) as invocation:
        outcomes = invocation.execute(invocation.runtime.tick())
    if as_json:
        print_json([outcome.to_json() for outcome in outcomes])
    elif outcomes:  # Silent otherwise, since cron mails any output.
        print_text("\n".join(f"{each.run} {each.status}" for each in outcomes))
    if invocation.stop_signal:
        return 128 + invocation.stop_signal
    return EXIT_FAILED if any(each.status == "failed" for each in outcomes) else 0


@click.command(epilog="\b\nExample:\n  covey triggers --json")
@click.option("--secret", is_flag=True, help="Print the default secret that signs notifications.")
@json_option
def triggers(secret: bool, as_json: bool) -> None:
    """List the schedules and webhooks, with their last and next firing."""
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


COMMANDS = (signal, tick, triggers)
