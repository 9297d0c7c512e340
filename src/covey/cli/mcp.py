"""`covey mcp`: serve the agents, and log in to other servers."""

import contextlib
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TextIO, TypeVar

import click

from covey.cli.loading import from_journal, load
from covey.cli.options import enter_folder, folder_options
from covey.cli.output import note, whoami

if TYPE_CHECKING:
    from covey.tools.mcp.login import Login

T = TypeVar("T")


@click.group(
    invoke_without_command=True,
    subcommand_metavar="[COMMAND]",
    epilog="\b\nExamples:\n  covey mcp --working-dir ~/shop\n  covey mcp login tickets",
)
@folder_options
@click.pass_context
def mcp(context: click.Context, working_dir: str | None, workspace: str | None) -> None:
    """Serve the agents as MCP tools on stdin and stdout, or log in to an MCP server."""
    workspace = enter_folder(working_dir, workspace)
    if context.invoked_subcommand is None:
        _serve(workspace)


@mcp.command(epilog="\b\nExample:\n  covey mcp login tickets")
@click.argument("server")
@click.option("--scope", "scopes", multiple=True, help="Ask for this scope too.")
@click.option("--no-browser", is_flag=True, help="Only print the address to open.")
def login(server: str, scopes: tuple[str, ...], no_browser: bool) -> None:
    """Log in to an MCP server in a browser. SERVER is its name in the project, or its url."""
    import webbrowser

    async def open_url(url: str) -> None:
        note(f"To log in, open this address in a browser on this machine:\n  {url}")
        if not no_browser:  # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    granted = _with_login(server, lambda each: each.start(scopes, open_url))
    note(f"Logged in to {server}" + (f", with the scopes: {' '.join(granted)}" if granted else "."))


@mcp.command(epilog="\b\nExample:\n  covey mcp logout tickets")
@click.argument("server")
def logout(server: str) -> None:
    """Delete the login to an MCP server, and have its tokens revoked."""
    match _with_login(server, lambda each: each.end()):
        case None:
            note(f"There is no login to {server}.")
        case True:
            note(f"Logged out of {server}.")
        case False:
            note(f"Logged out of {server}, which did not revoke the tokens. Do that on its site.")


def _with_login(server: str, work: "Callable[[Login], Awaitable[T]]") -> T:
    from covey.runtime.runtime import Runtime, manager_of

    async def use(runtime: Runtime) -> T:
        return await work((await manager_of(runtime)).services.mcp.login(server))

    return from_journal(use)


def _serve(workspace: str | None) -> None:
    import asyncio

    from covey.server.mcp.routes import require_sdk_to_serve

    require_sdk_to_serve()
    from covey.server.mcp.stdio import serve_pipes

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
