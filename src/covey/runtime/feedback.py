"""Records a person's opinion of a run."""

from functools import partial

from covey.journal import feedback as stored
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError
from covey.types.feedback import Feedback
from covey.types.values import encode, plain_input


async def give_feedback(
    services: RuntimeServices, run: str, good: bool, note: str, expected: object, by: str | None
) -> Feedback:
    if not (isinstance(good, bool) and isinstance(note, str) and isinstance(by, str | None)):
        raise ConfigError("feedback: good should be True or False, and note and by should be text")
    try:
        content = plain_input([note, expected])
    except TypeError as error:
        raise ConfigError(f"feedback: the expected result must be JSON: {error}") from None
    if len(encode(content)) > (limit := services.config.settings.limits.input_bytes):
        raise ConfigError(f"the feedback is over the limit of {limit:,} bytes (limits.input_bytes)")
    await services.store.require(run)
    feedback = Feedback("good" if good else "bad", content[0], content[1], by, services.clock.now())
    await services.store.change(partial(stored.add, run=run, feedback=feedback))
    return feedback
