"""Gives a model the messages that its user has sent during the run, each exactly once."""

from itertools import count

from covey.agents.transcript import Transcript
from covey.execution.frame import Frame
from covey.execution.requests import turn_name
from covey.execution.screening import REFUSED_MESSAGE
from covey.types.conversation import STEERING_NOTE
from covey.types.errors import Rejected
from covey.types.task import Task


class Steering:
    """Records which messages came before each model call, so a resume adds them there again."""

    def __init__(self, frame: Frame, transcript: Transcript) -> None:
        self._frame, self._transcript, scope = frame, transcript, frame.scope
        # Not a delegate or a router, for whom the user's words are not meant.
        self._is_steerable = scope.in_conversation and (
            scope.speaks_to_user or not scope.has_output_schema
        )

    def has_message_for(self, turn: int) -> bool:
        return _name(turn, 1) in (self._frame.state.notes or ()) or self._may_take(turn)

    async def add_before(self, turn: int) -> None:
        frame = self._frame
        # A turn that a crash cut off may have taken some messages, and now takes more.
        for number in count(1):
            name = _name(turn, number)
            if name not in (frame.state.notes or ()):
                if not self._may_take(turn):
                    return
                unread = frame.run.state.unread_steering.copy()
                screened = {id: await self._screened(each.text) for id, each in unread.items()}
                # While the hooks ran, an agent beside this one may have taken some.
                frame.note(
                    name,
                    {id: screened[id] for id in unread if id in frame.run.state.unread_steering},
                )
            for text in frame.note(name, {}).values():
                self._transcript.add_notice(frame.run.services.secrets.mask(text))

    async def _screened(self, text: str) -> str:
        try:
            return (await self._frame.screen_message(Task(text))).prompt
        except Rejected:
            return REFUSED_MESSAGE

    def _may_take(self, turn: int) -> bool:
        if not (self._frame.run.state.unread_steering and self._is_steerable):
            return False
        step = self._frame.state.children.get(turn_name(turn))
        return step is None or not step.finished


def _name(turn: int, number: int) -> str:
    return f"{STEERING_NOTE}{turn}.{number}"
