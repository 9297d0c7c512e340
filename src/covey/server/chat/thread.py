"""All that a chat client can do: send a message, answer a question, and decide an approval."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from covey.journal.inbox import WaitRow
from covey.runtime.run_options import RunOptions
from covey.server.access import Caller
from covey.server.service import Sent, Service
from covey.types.errors import ConfigError, NotFound, Taken
from covey.types.messages import File
from covey.types.outcome import Answer
from covey.types.values import Json, digest


@dataclass(frozen=True, slots=True)
class Thread:
    """A conversation of one user. Without a `session`, it lasts for one message."""

    service: Service
    caller: Caller
    session: str | None
    user: str | None

    async def send(self, agent: str, key: Json, text: str, files: Sequence[File]) -> Sent:
        """Begin a turn, or answer the open question. A known `key` changes nothing."""
        if not (text.strip() or files):
            raise ConfigError("the user's last message is missing or empty")
        options = self._options(key) | RunOptions(files=files)
        return await self.service.send(self.caller, agent, text, options)

    async def answer(self, question: str, text: str) -> Sent:
        """Answer this question only. A message would answer whichever question is open."""
        row, sent = await self.find(question)
        if row.answer and row.answer.data == {"prompt": text}:
            return sent
        if row.answer or not row.is_open:
            raise Taken(f"question {question} is no longer open")
        options = self._options({"question": question})
        return await self.service.answer_question(self.caller, sent.run, text, options, question)

    async def decide(self, answers: Mapping[str, Answer]) -> Sent:
        """Answer approvals by their ids. If any belongs to another thread, none is answered."""
        self.caller.require("approve")
        places = [(await self.find(id))[1] for id in answers]
        for id, answer in answers.items():
            await self.service.answer(self.caller, id, answer)
        return min((each for each in places if each.run == places[-1].run), key=lambda s: s.after)

    async def find(self, wait: str) -> tuple[WaitRow, Sent]:
        """A question or an approval of this thread, and where the reply to its answer begins."""
        store = self.service.store
        unknown = NotFound(f'this thread has no question or approval "{wait}"')
        try:
            row = await store.asked(wait)
        except NotFound:
            raise unknown from None
        ends, after = await store.ends(row.run, verified=True), row.seq
        if ends and ends[0].origin:  # On a cluster, a part of the turn has asked.
            ends = await store.ends(ends[0].origin.home, verified=True)
            after = ends[1].seq if ends else 0
        if not ends or (ends[0].session, ends[0].user) != (self.session, self.user):
            raise unknown
        if not self.caller.may_use(ends[0].agent):
            raise unknown
        return row, Sent(ends[0].run, after=after)

    def _options(self, key: Json) -> RunOptions:
        id = None if key is None else f"chat-{digest([self.user, self.session, key], 16)}"
        return {"id": id, "session": self.session, "user": self.user}


def attachment(url: str, name: str | None = None) -> File:
    """The file in a data URL. Its content and name decide its type, and the URL does not."""
    header, comma, content = url.partition(",")
    if not (comma and header.lower().startswith("data:")):
        raise ConfigError("a file should be sent as a data URL. Other addresses are not fetched.")
    try:
        data = unquote_to_bytes(content)
        if header.lower().endswith(";base64"):
            data = base64.b64decode(data, validate=True)
    except ValueError:
        raise ConfigError("a file's data URL is not valid") from None
    return File(name or "attachment", data)
