"""`covey chat`: a conversation, a line to a turn."""

from typing import Any

import click

from covey.cli.options import given_options, terms_options


@click.command(epilog="\b\nExample:\n  covey chat support --session ticket-9")
@click.argument("name", required=False)
@click.option("--session", metavar="ID", help="Continue this conversation. Default: a new one.")
@click.option("--user", help="Whose conversation this is.")
@terms_options
def chat(name: str | None, session: str | None, user: str | None, **options: Any) -> int:
    """Talk to an agent. Each line is a turn, /help lists commands, and Ctrl-D ends it."""
    from secrets import token_hex

    from covey.cli.chat_loop import ChatLoop
    from covey.cli.invocation import Invocation

    session = session or f"chat-{token_hex(4)}"
    turn_options = {"session": session, "user": user, **given_options(options)}
    with Invocation(options) as invocation:
        return ChatLoop(invocation, name, turn_options).run()


COMMANDS = (chat,)
