"""Commands about a product's users: their answers, their spending and their erasure."""

from datetime import timedelta
from typing import Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import age, given_options, json_option, resume_options
from covey.cli.output import counted, note, print_json, print_table, print_text, whoami


@click.command(epilog='\b\nExample:\n  covey answer 3f9c2a71b0de "Order 7"')
@click.argument("run")
@click.argument("text")
@resume_options
def answer(run: str, text: str, **options: Any) -> int:
    """Answer the question that a run asks its user, and continue the run."""
    from covey.cli.invocation import Invocation

    with Invocation(options) as invocation:
        return invocation.finish(
            invocation.runtime.answer(run, text, by=whoami(), **given_options(options))
        )


@click.command(epilog='\b\nExample:\n  covey steer 3f9c2a71b0de "Skip the tests folder"')
@click.argument("run")
@click.argument("text")
@click.option("--id", metavar="ID", help="A second message with this id is ignored.")
@json_option
def steer(run: str, text: str, id: str | None, as_json: bool) -> None:
    """Give a run's model a message before its next call, in whichever process it runs."""

    from_journal(lambda runtime: runtime.steer(run, text, id=id, by=whoami()))
    if as_json:
        print_json({"run": run})
    note("Recorded.")


@click.command(epilog="\b\nExample:\n  covey spend --user u7 --newer-than 7d")
@click.option("--user", help="Only this user's runs.")
@click.option("--agent", metavar="NAME", help="Only this agent's usage.")
@click.option(
    "--newer-than",
    type=age,
    default="30d",
    metavar="AGE",
    help="Only usage within AGE. Default: 30d.",
)
@json_option
def spend(user: str | None, agent: str | None, newer_than: timedelta, as_json: bool) -> None:
    """Show tokens and cost, by day, user and agent. Purged runs count too."""
    from decimal import Decimal

    from covey.types.usage import dollars

    found = from_journal(lambda runtime: runtime.spend(newer_than=newer_than))
    found = [e for e in found if user in (None, e["user"]) and agent in (None, e["agent"])]
    if as_json:
        return print_json(found)
    if not found:
        return note("Nothing was spent.")
    rows = [
        (
            each["day"],
            each["user"] or "",
            each["agent"],
            f"{each['input_tokens'] + each['output_tokens']:,}",
            "unknown" if each["cost_usd"] is None else dollars(Decimal(str(each["cost_usd"]))),
        )
        for each in found
    ]
    return print_table(("DAY (UTC)", "USER", "AGENT", "TOKENS", "COST"), rows)


@click.command(epilog="\b\nExample:\n  covey forget u7")
@click.argument("user")
@json_option
def forget(user: str, as_json: bool) -> None:
    """Erase a user's runs in any state, files, memory, and evaluations with the user's cases.

    Shared blackboards, the workspace, exports and backups stay as they are.
    """
    erased = from_journal(lambda runtime: runtime.forget(user))
    if as_json:
        print_json({"user": user, "purged": erased})
    elif erased:
        print_text("\n".join(erased))
    note(f"Erased {counted(len(erased), 'run')}, and any memory of {user!r}.")


COMMANDS = (answer, steer, spend, forget)
