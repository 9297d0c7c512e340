"""What a message that begins a turn must have, and what it inherits from its conversation."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from covey.journal.errors import Damaged
from covey.journal.sessions import latest_turn
from covey.journal.store import Store
from covey.runtime.commands import Start
from covey.runtime.run_options import DEFAULT_MODEL, RunOptions
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError


async def as_turn(services: RuntimeServices, command: Start, options: RunOptions) -> Start:
    """The command, with its conversation's model if `options` names no model."""
    started = command.started
    if started.session is None:
        return command
    if started.task.keys() == {"prompt"} and started.task["prompt"].isspace():
        raise ConfigError("the message has only spaces. Send some text, an input or a file.")
    if options.get("model"):
        return command
    names = await chosen_model(services.store, started.session, started.user)
    try:
        for name in names:
            services.model(name)
    except ConfigError as error:
        raise ConfigError(
            f'conversation "{started.session}" uses a model that is not available: {error} '
            f'Choose another model, or "{DEFAULT_MODEL}".'
        ) from None
    return replace(command, started=replace(started, terms=replace(started.terms, model=names)))


async def chosen_model(store: Store, session: str, user: str | None) -> list[str]:
    """The model that the latest turn began with, and its fallbacks. Empty if none was chosen."""
    latest = await store.read(partial(latest_turn, session=session, user=user))
    with suppress(Damaged):  # The new turn then fails, when it reads its history.
        if latest and (ends := await store.ends(latest, verified=True)):
            return ends[0].terms.model
    return []
