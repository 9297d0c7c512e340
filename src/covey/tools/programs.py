"""`shell` and `code_exec`. Models read their docstrings."""

import logging
import shutil
import sys
from dataclasses import asdict, replace
from typing import Annotated

from pydantic import Field

from covey.execution.context import Context, frame_of
from covey.execution.tool import Tool
from covey.guard.bounds import bounds_of
from covey.guard.decisions import note
from covey.guard.sandbox.process import Program
from covey.tools.function import function_tool
from covey.types.values import Json

logger = logging.getLogger("covey")

Timeout = Annotated[float, Field(gt=0)]

# Linux takes 128 KB in one argument, and a character may be four bytes.
MAX_COMMAND_LENGTH = 30_000


async def shell(
    command: Annotated[
        str, Field(min_length=1, max_length=MAX_COMMAND_LENGTH, pattern=r"^[^\x00]*$")
    ],
    ctx: Context,
    timeout: Timeout = 120,
) -> Json:
    """Run a shell command in the workspace, and get its output and exit code.

    It runs in a sandbox: it can change files in the workspace only, credentials are hidden, and
    there is usually no network. Nothing else lasts from one call to the next: no process, no
    variable, no `cd` and no file in $TMPDIR.

    Args:
        command: For bash. It gets no input.
        timeout: Seconds, after which it is killed.
    """
    bash = shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh"
    return await _run(Program((bash, "-c", command)), timeout, ctx)


async def code_exec(code: str, ctx: Context, timeout: Timeout = 10) -> Json:
    """Run a Python script in the workspace, and get what it prints and its exit code.

    It runs in a sandbox: it can change files in the workspace only, and there is usually no
    network. Each call is a new process, so no variable lasts.

    Args:
        code: The whole script. Print what you want to see.
        timeout: Seconds, after which it is killed.
    """
    return await _run(Program((sys.executable, "-u"), script=code), timeout, ctx)


async def _run(program: Program, timeout: float, ctx: Context) -> Json:
    bounds, seconds = bounds_of(ctx), min(timeout, frame_of(ctx).scope.limits.call_timeout)
    result = await bounds.sandbox.run(program, bounds.workspace, seconds, bounds.waived)
    if moved := result.quarantined:
        note(frame_of(ctx), "deny", "project files", quarantined=moved)
        # The scan cannot tell who made a file, and it may have been the user.
        logger.warning(
            "protected files appeared during a command, and are now: %s", ", ".join(moved)
        )
        why = "Protected files were renamed. Creating them needs approval, so use the write tool."
        result = replace(result, success=False, notes=(*result.notes, why))
    return {key: value for key, value in asdict(result).items() if value != ()}


PROGRAM_TOOLS: tuple[Tool, ...] = (
    function_tool(
        shell, subject="command", sandboxed=True, changes_files=True, approval=True, risk="medium"
    ),
    function_tool(code_exec, sandboxed=True, changes_files=True, risk="medium"),
)
