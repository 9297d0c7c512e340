"""`covey mcp`."""

import contextlib
import os
import sys
from typing import TextIO

import click

from covey.cli.output import whoami


@click.command(epilog="\b\nExample:\n  covey mcp --working-dir ~/shop")
@click.option("--working-dir", metavar="DIR", help="The project. The same as -C.")
@click.option("--workspace", metavar="DIR", help="Where file tools work. Default: the project.")
def mcp(working_dir: str | None, workspace: str | None) -> None:
    """Serve the agents as MCP tools on stdin and stdout."""
    import asyncio

    from covey.cli.invocation import load
    from covey.runtime.run_options import directory
    from covey.server.mcp.routes import require_sdk_to_serve

    require_sdk_to_serve()
    from covey.server.mcp.stdio import serve_pipes

    workspace = workspace and str(directory(workspace))
    os.chdir(directory(working_dir or "."))
    reading, writing = _private_pipes()
    try:
        with load(workspace=workspace) as runtime:
            asyncio.run(serve_pipes(runtime, whoami() or "mcp", reading, writing))
    finally:
        with contextlib.suppress(BrokenPipeError):
            writing.close()


def _private_pipes() -> tuple[TextIO, TextIO]:
    """Reserve stdin and stdout for MCP. Other code then reads nothing, and prints to stderr.

    That includes child processes. It is never undone, since threads and exit handlers may print
    after the server has stopped.
    """
    if not (sys.stdin and sys.stdout and sys.stderr):
        raise click.ClickException("covey mcp needs stdin, stdout and stderr, and one is closed")
    reading = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
    writing = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n")
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(nothing)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reading, writing


COMMANDS = (mcp,)
