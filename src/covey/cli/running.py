"""Commands that start or continue a run."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import (
    format_options,
    given_options,
    json_option,
    resume_options,
    run_options,
)
from covey.cli.output import command, located, note, print_json, whoami

if TYPE_CHECKING:
    from covey.cli.invocation import Invocation
    from covey.runtime.runtime import Runtime
    from covey.types.outcome import Outcome


@click.command(
    epilog='\b\nExample:\n  git diff | covey run reviewer "Review this" --budget-usd 0.50',
    context_settings={"allow_extra_args": True},
)
@click.argument("name")
@click.argument("prompt", default="")
@run_options
def run(name: str | None, prompt: str, **options: Any) -> int:
    """Run an agent or a workflow. Piped text joins the prompt."""
    from covey.agents.general import GENERAL
    from covey.cli.invocation import Invocation
    from covey.types.messages import File

    if extra := click.get_current_context().args:
        whole = command("run", name or "", " ".join([prompt, *extra]))
        raise click.UsageError(f"a prompt of several words needs quotes: {whole}")
    with Invocation(options) as invocation:
        if not invocation.has_run(options["id"]):
            _require_agent(invocation, name or GENERAL.name)  # Before any wait for stdin.
        prompt, input = _task(invocation, prompt, options)
        if name is None and not (prompt or input is not None or options["files"]):
            raise click.UsageError("give a prompt with -p, pipe one in, or name a command")
        running = invocation.runtime.run(
            name or GENERAL.name,
            prompt,
            input=input,
            files=[File.read(located(each), options["encoding"]) for each in options["files"]],
            id=options["id"],
            session=options["session"],
            user=options["user"],
            labels=dict(options["labels"]),
            correlation_id=options["correlation_id"],
            **given_options(options),
        )
        return invocation.finish(running)


def _require_agent(invocation: "Invocation", name: str) -> None:
    from covey.types.errors import ConfigError

    try:
        invocation.agent_for(name)
    except ConfigError as error:
        if invocation.services.agents or invocation.services.registry.problems:
            raise
        raise ConfigError(
            f"{error} covey looked in {Path.cwd()}. Go to the folder that holds agents/, name it "
            "with -C, or start a project with `covey init`."
        ) from None


def _task(invocation: "Invocation", prompt: str, options: dict[str, Any]) -> tuple[str, Any]:
    from covey.cli.stdin import TOO_LARGE, is_piped, read_piped
    from covey.project.source import parse_json, parse_yaml, read_text
    from covey.types.errors import ConfigError

    max_size, name = invocation.services.config.settings.limits.input_bytes, options["input_file"]
    encoding = options["encoding"] or "utf-8"
    if name == "-":
        text = read_piped(max_size, needed=True, encoding=encoding) or ""
        return prompt, parse_json(text, "stdin").value
    input = None
    if name is not None:
        if name.lstrip().startswith(("{", "[")) and not os.path.exists(name):  # noqa: PTH110
            raise click.UsageError("--input takes a file. Pipe JSON in with: --input -")
        text = read_text(located(name), name, max_size, TOO_LARGE, encoding)
        is_yaml = name.lower().endswith((".yaml", ".yml"))
        source = parse_yaml(text, name, is_data=True) if is_yaml else parse_json(text, name)
        if (input := source.value) is None and source.tree() is None:
            raise ConfigError(f"{name}: it is empty. Write {{}} for no data.")
    if not is_piped():
        return prompt, input
    has_task = prompt or name is not None or options["files"] or invocation.has_run(options["id"])
    piped = read_piped(
        max_size, needed=options["wait_for_stdin"] or not has_task, encoding=encoding
    )
    if piped is None:
        note("note: nothing has come on stdin, so it is not read. Use --stdin to wait for it.")
    return "\n\n".join(filter(None, [prompt, (piped or "").strip("\n")])), input


@click.command(epilog="\b\nExample:\n  covey resume 3f9c2a71b0de --budget-usd 5")
@click.argument("run")
@click.option(
    "--keep", multiple=True, metavar="STEP", help="Use what was recorded for this changed step."
)
@click.option("--keep-all", is_flag=True, help="Use what was recorded for every changed step.")
@click.option(
    "--redo", multiple=True, metavar="STEP", help="Run this step again, effects included."
)
@format_options
@resume_options
def resume(run: str, **options: Any) -> int:
    """Continue a waiting, interrupted or failed run. It keeps its limits unless given new ones."""
    from covey.cli.invocation import Invocation
    from covey.runtime.batch.file_format import FileFormat

    given = given_options(options) | {key: options[key] for key in ("keep", "keep_all", "redo")}
    format = FileFormat.of(options)
    with Invocation(options) as invocation:
        found = invocation.wait(invocation.runtime.runs(run))
        if found and found[0].agent in ("covey:batch", "covey:eval"):
            from covey.cli.batch_report import resume_batch

            invocation.prepare_for_batch()
            return resume_batch(invocation, run, given, format)
        given |= format.given()
        return invocation.finish(invocation.runtime.resume(run, **given))


@click.command(
    epilog="\b\nExample:\n  covey fork 3f9c2a71b0de --from loan/risk --model openai/gpt-6-luna"
)
@click.argument("run")
@click.option(
    "--from",
    "step",
    required=True,
    metavar="STEP",
    help="The first step to run again, as a key from `covey show`.",
)
@click.option("--id", metavar="RUN", help="Name the new run.")
@click.option("--restore-files", is_flag=True, help="Start from the files as they were at STEP.")
@resume_options
def fork(run: str, step: str, id: str | None, restore_files: bool, **options: Any) -> int:
    """Start a new run that keeps the steps finished before STEP."""
    from covey.cli.invocation import Invocation

    with Invocation(options) as invocation:
        return invocation.finish(
            invocation.runtime.fork(
                run, step, id=id, restore_files=restore_files, **given_options(options)
            )
        )


@click.command(epilog="\b\nExample:\n  covey cancel 3f9c2a71b0de")
@click.argument("run")
@json_option
def cancel(run: str, as_json: bool) -> None:
    """End a run for good, in whichever process it runs, and undo the steps that have an undo.

    A failed run keeps its error.
    """
    from covey.cli.invocation import Invocation
    from covey.runtime.inbox import cancel_run, cancellation_by
    from covey.runtime.runtime import manager_of
    from covey.runtime.undo.requests import unfinished_undos

    async def end(runtime: "Runtime") -> tuple["Outcome", list[str]]:
        manager = await manager_of(runtime)
        ended = await cancel_run(manager, run, cancellation_by(whoami()))
        return ended, await unfinished_undos(manager.services.store, run)

    outcome, undos = from_journal(end)
    if undos or outcome.undo:  # Only an undo needs the project's code.
        with Invocation() as invocation:
            invocation.execute(invocation.runtime.cancel(run))
            for undo in dict.fromkeys(filter(None, [outcome.undo, *undos])):
                invocation.explain_undo(undo)
    if as_json:
        print_json(outcome.to_json())
    elif outcome.status == "cancelled":
        note(f"{outcome.error}")
    else:
        note(f"run {run} had already ended: {outcome.status}")


COMMANDS = (run, resume, fork, cancel)
