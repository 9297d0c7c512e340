"""Commands for the questions that runs wait on."""

from typing import TYPE_CHECKING, Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import (
    by_option,
    given_options,
    json_option,
    refuse_run_flags,
    resume_options,
    together,
)
from covey.cli.output import (
    command,
    describe_approval,
    json_argument,
    note,
    print_json,
    print_text,
)

if TYPE_CHECKING:
    from covey.cli.invocation import Invocation
    from covey.runtime.runtime import Runtime
    from covey.types.outcome import Approval


@click.command(epilog="\b\nExample:\n  covey approvals --json")
@click.argument("run", required=False)
@json_option
def approvals(run: str | None, as_json: bool) -> None:
    """List what waits for an answer, in one run or in all."""

    async def read(runtime: "Runtime") -> list[tuple["Approval", str | None]]:
        waiting = await runtime.approvals(run)
        runs = await runtime.runs(*{each.run for each in waiting}) if waiting else []
        users = {info.run: info.user for info in runs}
        return [(each, users.get(each.run)) for each in waiting]

    found = from_journal(read)
    if as_json:
        print_json([approval.to_json() | {"user": user} for approval, user in found])
    elif found:
        print_text("\n\n".join(describe_approval(approval, user) for approval, user in found))
    else:
        note("Nothing is waiting.")


_answer_options = together(
    click.argument("id"),
    by_option("Who is answering"),
    click.option(
        "--note", "remark", default="", help="The reason. After a rejection, the agent is told."
    ),
    click.option("--data", metavar="JSON", help="An answer for the code that asked."),
    click.option("--no-resume", is_flag=True, help="Only record the answer."),
    resume_options,
)


@click.command(epilog="\b\nExample:\n  covey approve 81bff2925c18 --arguments '{\"cents\": 500}'")
@_answer_options
@click.option(
    "--arguments",
    metavar="JSON",
    help="Run the tool with these arguments instead. Give all of them.",
)
def approve(arguments: str | None, **options: Any) -> int:
    """Approve a request, and continue the run."""
    corrected = json_argument(arguments, "--arguments")
    if arguments is not None and not isinstance(corrected, dict):
        raise click.UsageError("--arguments should be a JSON object with all the tool's arguments")
    return _answer("approve", {"arguments": corrected}, **options)


@click.command(epilog='\b\nExample:\n  covey reject 81bff2925c18 --note "Already refunded"')
@_answer_options
def reject(**options: Any) -> int:
    """Reject a request, and continue the run.

    For a call whose outcome is unknown, --data gives the result that it did have.
    """
    return _answer("reject", {}, **options)


def _answer(
    verb: str,
    more: dict[str, Any],
    id: str,
    by: str | None,
    remark: str,
    data: str | None,
    no_resume: bool,
    **options: Any,
) -> int:
    from covey.cli.invocation import Invocation

    if no_resume:
        refuse_run_flags(options)
    answer = more | {"by": by, "note": remark, "data": json_argument(data, "--data")}
    with Invocation(options) as invocation:
        _refuse_run_id(invocation, verb, id)
        give = getattr(invocation.runtime, verb)
        if not no_resume:
            return invocation.finish(give(id, **answer, **given_options(options)))
        outcome = invocation.wait(give(id, **answer, resume=False))
    if options["as_json"]:
        print_json(outcome.to_json())
    how = "A worker goes on. Wait for it" if invocation.services.cluster else "Go on"
    note(f"Recorded. {how} with: {command('resume', outcome.run)}")
    return 0


def _refuse_run_id(invocation: "Invocation", verb: str, id: str) -> None:
    """Run ids and approval ids look alike, and are printed side by side."""
    from covey.types.errors import ConfigError

    if not invocation.has_run(id):
        return
    waiting = invocation.wait(invocation.runtime.approvals())
    if all(each.id != id for each in waiting):
        own = [command(verb, each.id) for each in waiting if each.run == id]
        hint = f"Use: {' or '.join(own)}" if own else "It waits for no answer."
        raise ConfigError(f'"{id}" is a run, not an approval. {hint}')


COMMANDS = (approvals, approve, reject)
