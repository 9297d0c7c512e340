"""Commands for pools, and for going from one machine to many."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.cli.loading import load
from covey.cli.options import json_option, workspace_option
from covey.cli.output import located, note, print_json, print_table
from covey.system.signals import on_stop_signal

if TYPE_CHECKING:
    from covey.cluster import Worker
    from covey.runtime.runtime import Runtime


@click.command(epilog="\b\nExample:\n  covey worker --slots 200")
@click.option("--slots", type=click.IntRange(1), metavar="N", help="Runs at once. Default: 100.")
@workspace_option
def worker(slots: int | None, workspace: str | None) -> None:
    """Carry out a cluster's runs, until SIGTERM or Ctrl-C. It needs `engine` in covey.yaml."""
    import asyncio

    from covey.cluster import Worker

    runtime = load(workspace=workspace and located(workspace))
    asyncio.run(_work(runtime, Worker(runtime, slots=slots)))


async def _work(runtime: "Runtime", worker: "Worker") -> None:
    import asyncio

    def stop() -> None:
        note("Stopping once the runs under way have ended or been passed on.")
        worker.stop()

    async def announce() -> None:
        await worker.ready.wait()
        note(f"Ready for {worker.slots} runs at once.")

    loop = asyncio.get_running_loop()
    on_stop_signal(lambda _: loop.call_soon_threadsafe(stop))
    announcing = asyncio.create_task(announce())
    async with runtime:
        await worker.run()
    await announcing


@click.command(epilog="\b\nExample:\n  watch covey pools")
@json_option
def pools(as_json: bool) -> None:
    """Show how much of each pool is in use, on every machine."""
    import asyncio
    from dataclasses import asdict

    with load() as runtime:
        found = asyncio.run(runtime.pools())
    if as_json:
        print_json([*map(asdict, found)])
    elif not found:
        note("There are no pools. Declare them under `pools` in covey.yaml.")
    else:
        headings = ("POOL", "AGENT", "USE", "RUNNING", "WAITING", "SIZE", "RANGE", "PROCESSES")
        rows = [
            (
                *(p.name, p.agent, f"{p.running / p.size:.0%}"),
                *(f"{count:,}" for count in (p.running, p.waiting, p.size)),
                *(f"{p.minimum:,} to {p.capacity:,}", str(p.processes)),
            )
            for p in found
        ]
        print_table(headings, rows)


@click.group(epilog="\b\nExample:\n  covey journal copy .covey/journal.db postgresql://db/covey")
def journal() -> None:
    """Move the journal to PostgreSQL."""


@journal.command(
    epilog="\b\nExample:\n  covey journal copy .covey/journal.db postgresql://db/covey"
)
@click.argument("source")
@click.argument("target")
@json_option
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy a whole journal, SQLite or PostgreSQL, into an empty one on PostgreSQL.

    With COVEY_JOURNAL_KEY the copy is encrypted. If the source has another key, put that in
    COVEY_JOURNAL_OLD_KEY. Nothing may be running.
    """
    from covey.journal.keyring import KEY_VARIABLE, OLD_KEY_VARIABLE, EncryptionSettings
    from covey.journal.opening import needing_psycopg
    from covey.journal.postgres.address import Address
    from covey.project.configuration import configuration
    from covey.project.settings import location_of
    from covey.types.errors import ConfigError

    env = configuration(Path.cwd(), {})["env"]
    old = location_of(source, Path.cwd(), env, "SOURCE")
    new = location_of(target, Path(), env, "TARGET")
    if not isinstance(new, Address):
        raise ConfigError("TARGET should be a URL that starts with postgresql://")
    if old is None or (isinstance(old, Path) and not old.is_file()):
        raise ConfigError(f"{source}: no such file")
    with needing_psycopg():
        from covey.journal.postgres.copy import copy

    key = env.get(KEY_VARIABLE) or None
    encryption = EncryptionSettings(
        env.get(OLD_KEY_VARIABLE) or key, variable=OLD_KEY_VARIABLE, encrypts=False
    )
    runs = copy(old, new, encryption, key)
    if as_json:
        print_json({"runs": runs, "journal": new.shown})
    note(f"Copied {runs:,} runs. Now set `journal` in covey.yaml to {new.shown}")


COMMANDS = (worker, pools, journal)
