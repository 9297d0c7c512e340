"""Delivers the journal's notifications, each at least once and always with the same id."""

import asyncio
import logging
from base64 import b64encode
from datetime import UTC, datetime
from functools import partial
from urllib.parse import quote

from covey.execution.threads import invoke
from covey.journal.notifications import Notification, cause_of
from covey.journal.store import Store
from covey.models.connections import client_options, proxy_for
from covey.project.settings import filled
from covey.project.triggers import NotifyTarget
from covey.runtime.config import RuntimeConfig
from covey.types import events as ev
from covey.types.errors import CoveyError
from covey.types.outcome import iso
from covey.types.values import Json, clip, digest, encode, tidy_lines

logger = logging.getLogger("covey")

TIMEOUT_SECONDS = 10
# Another process sends a notification again if its sender has not finished within this time.
CLAIM_SECONDS = 60
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 2, 3600
MAX_TEXT = 500
# With these, the longest message still fits the 2,000 characters that some chat services take.
MAX_LATER_LINES, MAX_LATER_TEXT = 7, 180


async def default_secret(store: Store) -> str:
    """Derived from the journal's signing key, so that every process has the same one."""
    encoded = await store.change(lambda db: b64encode(db.keyring.sign(b"notify")).decode())
    return f"whsec_{encoded}"


class Notifier:
    def __init__(self, config: RuntimeConfig) -> None:
        self._config, self._store = config, config.store
        self._targets = {each.key: each for each in config.settings.notify}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._pending: set[str] = set()

    def deliver_soon(self) -> None:
        """Each target has a task of its own, so that a slow target holds up no other."""
        self._pending.update(self._targets)
        for key in self._targets:
            if key not in self._tasks or self._tasks[key].done():
                self._tasks[key] = asyncio.create_task(self._deliver_to(self._targets[key]))

    async def deliver(self) -> None:
        self.deliver_soon()
        await self.aclose()

    async def aclose(self) -> None:
        """Wait for the attempts under way, so that a command which exits has tried each once."""
        await asyncio.gather(*self._tasks.values())

    async def _deliver_to(self, target: NotifyTarget) -> None:
        while target.key in self._pending:
            self._pending.remove(target.key)
            try:
                due = await self._store.notifications.take_due(target.key, CLAIM_SECONDS)
                sent = await asyncio.gather(*(self._attempt(target, each) for each in due))
            except CoveyError as error:
                logger.warning("notifications are held up: %s", error)
                return
            if any(sent):  # There may be more than were taken.
                self._pending.add(target.key)

    async def _attempt(self, target: NotifyTarget, notification: Notification) -> bool:
        try:
            if message := await self._message(notification):
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._send(target, message)
        except Exception as error:  # Whatever a client library raises, the notification is kept.
            seconds = FIRST_RETRY_SECONDS * 2 ** min(notification.attempts - 1, 20)
            await self._store.notifications.postpone(notification, min(seconds, MAX_RETRY_SECONDS))
            problem = self._config.secrets.redact(str(error) or type(error).__name__)
            logger.warning(
                "a notification about run %s was not delivered (%s). It is kept, and covey serve "
                "or covey tick tries again.",
                notification.run,
                problem,
            )
            return False
        await self._store.notifications.remove(notification)
        return True

    async def _message(self, notification: Notification) -> Json:
        """None for a question that has been answered since. Events for display are masked."""
        run, seq, store = notification.run, notification.seq, self._store
        (started,), (event,) = await store.events(run, 0, 1), await store.events(run, seq - 1, 1)
        assert isinstance(started, ev.RunStarted)
        if isinstance(event, ev.ApprovalAsked):
            asked, row = event.approval, await store.asked(event.approval.id)
            if row.answer or not row.is_open:
                return None
            text = _abridged(f"{asked.agent} asks: {asked.question}")
            more = {"approval": {"id": asked.id, "expires_at": iso(asked.expires_at)}}
        else:
            assert isinstance(event, ev.RunEnded)
            error = event.outcome.error
            ending = f"Run {run} of {started.agent} {event.outcome.status}"
            text = clip(ending + f": {error}" * bool(error), MAX_TEXT)
            more = {"error": {"kind": error.kind}} if error else {}
        page = f"{self._config.settings.server.url.rstrip('/')}/runs/{quote(run, safe='')}"
        return {
            "id": f"msg_{digest([run, started.at, seq, notification.target], 16)}",
            "type": cause_of(event),
            "timestamp": iso(event.at),
            "run": run,
            "agent": started.agent,
            "text": text,
            "url": page,
            **more,
        }

    async def _send(self, target: NotifyTarget, message: Json) -> None:
        env = self._config.env
        url = filled(target.url, env)
        if not url.lower().startswith(("http://", "https://")):
            await invoke(partial(_send_with_apprise, url, message))
            return None
        if target.secret_env is None:
            secret = await default_secret(self._store)
        elif not (secret := env.get(target.secret_env, "")):
            raise ValueError(f"{target.secret_env} is not set")
        return await _post(url, secret, message)


def _abridged(question: str) -> str:
    """The last line always stays, since the guard's question ends with its advice."""
    first, *later = tidy_lines(question)
    if len(later) > MAX_LATER_LINES:
        later = [*later[: MAX_LATER_LINES - 2], "  …", later[-1]]
    clipped = ("  " * line.startswith(" ") + clip(line, MAX_LATER_TEXT) for line in later)
    return "\n".join([clip(first, MAX_TEXT), *clipped])


async def _post(url: str, secret: str, message: Json) -> None:
    import aiohttp
    from standardwebhooks import Webhook

    body, now = encode(message), datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": message["id"],
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(message["id"], now, body.decode()),
    }
    async with (
        aiohttp.ClientSession(**client_options(await invoke(partial(proxy_for, url)))) as session,
        session.post(url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        if not 200 <= response.status < 300:
            raise ValueError(f"the target answered with HTTP {response.status}")


def _send_with_apprise(url: str, message: Json) -> None:
    try:
        import apprise
    except ImportError:
        raise ValueError("this kind of url needs: pip install 'covey[notify]'") from None
    sender = apprise.Apprise()
    if not sender.add(url):
        raise ValueError("Apprise does not know this kind of url")
    body = f"{message['text']}\n{message['url']}\n{message['id']}"
    # As text, so that a model's words cannot become markup or a mention.
    if not sender.notify(body, f"covey: {message['type']}", body_format=apprise.NotifyFormat.TEXT):
        raise ValueError("the service did not take it")
