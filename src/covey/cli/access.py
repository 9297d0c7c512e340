"""Commands for grants, and for the journal's key."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option
from covey.cli.output import note, print_json, print_table

if TYPE_CHECKING:
    from covey.runtime.runtime import Runtime
    from covey.types.grant import Grant


@click.command(epilog="\b\nExample:\n  covey grants --all")
@click.argument("run", required=False)
@click.option("--all", "everything", is_flag=True, help="Also list the grants that have ended.")
@json_option
def grants(run: str | None, everything: bool, as_json: bool) -> None:
    """List what the guardian has granted, in one run or in all."""
    from covey.journal.listing import unknown_run

    async def look_up(runtime: "Runtime") -> "list[Grant]":
        if run is not None and not await runtime.runs(run):
            raise unknown_run(run)
        return await runtime.grants(run)

    found = from_journal(look_up)
    listed = [grant.to_json() for grant in found if everything or grant.status == "active"]
    if as_json:
        print_json(listed)
    elif listed:
        header = [key.upper().replace("_", " ") for key in listed[0]]
        print_table(header, [[*map(str, grant.values())] for grant in listed])
    else:
        note("There are no grants." if everything else "No grant is active.")


@click.command(epilog="\b\nExample:\n  covey revoke 5d0c6f1e22ab")
@click.argument("id")
@json_option
def revoke(id: str, as_json: bool) -> None:
    """End a grant at once. Its agent gets no other for that resource in that run."""
    grant = from_journal(lambda runtime: runtime.revoke(id))
    if as_json:
        print_json(grant.to_json())
    note(f"Revoked {grant.resource} from {grant.agent} in run {grant.run}.")


@click.command(epilog="\b\nExample:\n  COVEY_JOURNAL_KEY=$(cat journal.key) covey rekey")
def rekey() -> None:
    """Encrypt the journal with the key in COVEY_JOURNAL_KEY.

    If it is encrypted already, put its present key in COVEY_JOURNAL_OLD_KEY. Nothing else may have
    the journal open.
    """
    from covey.cli.stdin import HISTORY_FILE
    from covey.journal.keyring import KEY_VARIABLE, OLD_KEY_VARIABLE
    from covey.journal.sqlite.rekey import rekey as rekey_journal
    from covey.project.configuration import configuration
    from covey.project.settings import Settings
    from covey.types.errors import ConfigError

    keywords = configuration(Path.cwd(), {})
    env = keywords["env"]
    path = Settings.model_construct(**keywords).journal_location(Path.cwd(), env)
    if not env.get(KEY_VARIABLE):
        raise ConfigError(
            f"set {KEY_VARIABLE} to the new key. Make one with: openssl rand -base64 32"
        )
    if not isinstance(path, Path | None):
        raise ConfigError(
            "a PostgreSQL journal gets another key by being copied: covey journal copy --help"
        )
    if path is None or not path.exists():
        raise ConfigError(
            "there is no journal yet. A new one is encrypted as soon as it has a key."
        )
    rekey_journal(path, env.get(OLD_KEY_VARIABLE) or None, env[KEY_VARIABLE])
    Path(HISTORY_FILE).unlink(missing_ok=True)  # It holds prompts in the clear.
    note(f"{os.path.relpath(path)} is now encrypted. Without {KEY_VARIABLE} it is lost.")


COMMANDS = (grants, revoke, rekey)
