"""`covey serve`."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import click

from covey.cli.loading import load
from covey.cli.options import enter_folder, folder_options
from covey.cli.output import note
from covey.system.signals import on_stop_signal

if TYPE_CHECKING:
    from covey.server import Server

# How long requests under way get when the server is told to stop.
GRACE_SECONDS = 3


@click.command(epilog="\b\nExample:\n  covey serve --open")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=7420,
    help="The port to listen on. Default: 7420. 0 picks a free port.",
)
@click.option("--open", "browse", is_flag=True, help="Open the page in a browser.")
@folder_options
@click.option("--new-token", is_flag=True, help="Replace the owner's token.")
def serve(
    host: str,
    port: int,
    browse: bool,
    working_dir: str | None,
    workspace: str | None,
    new_token: bool,
) -> None:
    """Serve the page, the JSON API, MCP and A2A. It prints the address to open."""
    from covey.runtime.checks.variables import unset_variables
    from covey.runtime.runtime import config_of
    from covey.server import Server
    from covey.server.access import TOKEN_VARIABLE, owners_token

    workspace = enter_folder(working_dir, workspace)
    with _listening(host, port) as listener, load(workspace=workspace) as runtime:
        config = config_of(runtime)
        token = owners_token(Path.cwd(), config.env, renew=new_token)
        server = Server(runtime, token=token, hosts=[host])
        bound, port = listener.getsockname()[:2]
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        address = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/"
        sign_in_url = f"{address}?token={quote(token, '')}"
        # Whoever supplied the token has it already, and stdout often goes to a log.
        is_supplied = bool(config.env.get(TOKEN_VARIABLE))
        if is_supplied:
            note(f"To sign in, add ?token= and the value of {TOKEN_VARIABLE} to the address.")
            if new_token:
                note(f"warning: --new-token has no effect. Change {TOKEN_VARIABLE} instead.")
        if not bound.startswith(("127.", "::1")):
            note("warning: other machines can reach this server, and HTTP shows them its tokens.")
            note("Put it behind a proxy that speaks HTTPS.")
        for variable in unset_variables(config.settings, config.env):
            note(f"warning: {variable}. Set it in the environment or in .env, and restart.")
        printed = address if is_supplied else sign_in_url
        _run(server, listener, printed, sign_in_url if browse else None)


@contextlib.contextmanager
def _listening(host: str, port: int) -> Iterator[socket.socket]:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
        # Connections inherit this. Without it, each short reply waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        why = str(error.strerror).partition(" (")[0]
        raise click.ClickException(
            f"cannot listen on {host}:{port}: {why}. Choose another with --host or --port."
        ) from None
    with listener:
        yield listener


def _run(app: "Server", listener: socket.socket, printed_url: str, browser_url: str | None) -> None:
    import asyncio
    import webbrowser

    import uvicorn

    class Uvicorn(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            """Uvicorn's version re-raises the signal afterwards, but a clean stop should exit 0."""
            on_stop_signal(lambda number: self.handle_exit(number, None))
            yield

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                click.echo(printed_url)  # Other output is masked, and the token is a known secret.
                note("Serving. Stop with Ctrl-C; runs under way go on at the next start.")
                if browser_url:
                    asyncio.get_running_loop().run_in_executor(None, webbrowser.open, browser_url)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.end_streams()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,  # It would show the token of the first request.
        server_header=False,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    Uvicorn(config).run([listener])


COMMANDS = (serve,)
