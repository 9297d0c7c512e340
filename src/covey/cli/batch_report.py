"""Executes a new or resumed batch, and reports the results."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.cli.evaluation_report import finish_evaluation
from covey.cli.invocation import Invocation
from covey.cli.output import (
    comma_separated,
    command,
    note,
    print_json,
    print_text,
    printable,
    spending,
)
from covey.execution.run_state import RunState
from covey.runtime.batch import agent as batch, row_runs
from covey.runtime.batch.child_runs import with_format
from covey.runtime.batch.commands import with_rows
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.input import BatchInput
from covey.runtime.batch.results import write_results
from covey.runtime.commands import Resume, Start
from covey.runtime.run_options import amended_command
from covey.types.errors import ConfigError
from covey.types.evaluation import EVALUATION
from covey.types.task import Task
from covey.types.values import decode, encode


def resume_batch(invocation: Invocation, run: str, options: Any, format: FileFormat) -> int:
    state = invocation.recorded_state(run)
    command = amended_command(invocation.services, run, options)
    command = invocation.wait(with_format(invocation.services.store, command, format))
    if state.started.agent == EVALUATION:
        return finish_evaluation(invocation, command, state.terms.options)
    if "file" not in state.terms.options:
        raise ConfigError(f"the batch {run} {batch.CAME_FROM_PYTHON}")
    return finish_batch(invocation, command, state)


def finish_batch(invocation: Invocation, run_command: Start | Resume, state: RunState) -> int:
    services, store = invocation.services, invocation.services.store
    batch_options = state.terms.options | run_command.terms.options
    with contextlib.ExitStack() as stack:
        # Read the file here too, so that a bad file is reported before any run starts.
        task = Task.from_json(state.started.task)
        batch_input = BatchInput(services, task, batch_options["file"])
        stack.callback(batch_input.close)
        if "pages" in batch_options and not Path(batch_options["file"]).exists():
            # The batch was started on another machine.
            invocation.wait(batch.fill(batch_input, store, batch_options))
            batch_options = batch_options | {"out": None}
        else:
            batch_input.read(FileFormat.of(batch_options))
        invocation.wait(row_runs.require_same_rows(store, run_command.id, batch_input))
        invocation.wait(row_runs.require_no_repeats(store, run_command.id, batch_input))
        if services.cluster:
            run_command = with_rows(run_command, batch_input)
        outcome = invocation.execute(invocation.start_or_resume(run_command))
        if outcome.status == "running":
            return invocation.report(outcome)
        spool = stack.enter_context(tempfile.TemporaryFile())

        async def collect() -> None:
            async for result in row_runs.results(store, outcome, batch_input):
                spool.write(encode(result) + b"\n")
            spool.seek(0)

        invocation.wait(collect())
        if out := batch_options.get("out"):
            write_results(Path(out), Path(out).name, map(decode, spool))
        elif not invocation.as_json:
            for line in spool:
                print_text(printable(line.decode()))

    if invocation.as_json:
        print_json(outcome.to_json())
    counts = [f"{count:,} {what}" for what, count in (outcome.result or {}).items() if count]
    note(comma_separated(f"batch {outcome.run}", *counts, spending(outcome.usage)))
    if outcome.status == "waiting":
        # The outcome lists only the first rows that wait.
        if invocation.wait(store.count_approvals(outcome.run)):
            note(f"See what they ask with: {command('approvals')}")
        others = [each for each in outcome.waits if each.kind != "approval"]
        invocation.explain(replace(outcome, approvals=[], waits=others))
        note(f"Once their waits are over, finish the batch with: {command('resume', outcome.run)}")
    else:
        invocation.explain(outcome)
    return invocation.exit_code(outcome)
