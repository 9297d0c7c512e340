"""Tokens, and what their holders may do."""

import contextlib
import hmac
import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from covey.journal.listing import RunInfo
from covey.journal.sqlite.files import make_private_folder
from covey.project.server import Role, TokenSettings
from covey.server.problems import Refused
from covey.types.errors import ConfigError, CoveyError, NotFound, Taken
from covey.types.values import digest

logger = logging.getLogger("covey")

OWNER = "owner"
TOKEN_VARIABLE = "COVEY_TOKEN"
MIN_TOKEN_LENGTH = 16
# The routes open to end users. Each must read only the caller's own runs, through `user_views`.
USER_ROUTES = frozenset(
    {
        "GET /api/v1/me",
        "GET /api/v1/agents",
        "GET /api/v1/conversation",
        "GET /api/v1/runs",
        "POST /api/v1/runs",
        "GET /api/v1/runs/{}",
        "GET /api/v1/runs/{}/events",
        "POST /api/v1/runs/{}/answer",
        "POST /api/v1/runs/{}/steer",
        "POST /api/v1/runs/{}/cancel",
        "GET /api/v1/runs/{}/feedback",
        "POST /api/v1/runs/{}/feedback",
        "GET /v1/models",
        "POST /v1/chat/completions",
        "POST /ag-ui/{}",
        "POST /ai-sdk/{}",
    }
)
_GENERIC_ERRORS: dict[type[CoveyError], str] = {
    NotFound: "there is no such run or agent",
    Taken: "this conflicts with an earlier request, or with the state of the run",
    ConfigError: "this request cannot be carried out",
    CoveyError: "something went wrong. Try again later.",
}


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    roles: frozenset[Role]
    user: str | None = None
    """Set for an end user, who reaches only the runs of this user."""
    agents: tuple[str, ...] = ()
    """The names or globs of the agents that an end user may run."""
    expires_at: float | None = None
    """Seconds since the epoch."""

    @property
    def seconds_left(self) -> float | None:
        return None if self.expires_at is None else max(self.expires_at - time.time(), 0)

    def may(self, role: Role) -> bool:
        return role == "view" or role in self.roles

    def require(self, role: Role, purpose: str = "") -> None:
        if not self.may(role):
            why = f", which it takes {purpose}" if purpose else ""
            raise Refused(403, "role", f'the token "{self.name}" lacks the role {role}{why}')

    @property
    def may_give_feedback(self) -> bool:
        """Feedback becomes the checks of test cases, so a read-only token gives none."""
        return self.may("run") or self.may("approve")

    def require_feedback_role(self) -> None:
        if not self.may_give_feedback:
            raise Refused(403, "role", f'the token "{self.name}" lacks the role run or approve')

    def may_use(self, agent: str) -> bool:
        """No glob admits a built-in agent, and only a glob with a prefix admits prefixed names."""
        if self.user is None or agent in self.agents:
            return True
        return not agent.startswith("covey:") and any(
            (":" in glob) == (":" in agent) and fnmatchcase(agent, glob) for glob in self.agents
        )

    def may_see(self, own: RunInfo) -> bool:
        """For a run that was selected by this user. A part of another run is a delegate's work."""
        return own.parent is None and self.may_use(own.agent)

    def refuse_user(self, action: str) -> None:
        if self.user is not None:
            raise Refused(403, "role", f"a user's token cannot {action}")

    def acting_for(self, user: str | None) -> str | None:
        """The user whom a request is about. `user` is the user that the request names, if any."""
        if user not in (None, self.user):
            self.refuse_user("choose a user")
        return self.user or user

    def stored_id(self, id: str | None) -> str | None:
        """Each user has ids of their own, so that none can take or probe another's."""
        return id if self.user is None or id is None else f"u-{digest([self.user, id], 16)}"

    @contextlib.contextmanager
    def generic_errors(self) -> Iterator[None]:
        """For an end user, replace the text of errors, which may describe the project."""
        try:
            yield
        except CoveyError as error:
            if self.user is None or isinstance(error, Refused):
                raise
            kind = next(each for each in _GENERIC_ERRORS if isinstance(error, each))
            if str(error) != _GENERIC_ERRORS[kind]:
                level = logging.INFO if kind in (NotFound, Taken) else logging.WARNING
                logger.log(level, "a request of %s failed: %r", self.name, error)
            raise kind(_GENERIC_ERRORS[kind], kind=error.kind) from error


class Tokens:
    def __init__(
        self, owner: str | None, named: Mapping[str, TokenSettings], env: Mapping[str, str]
    ) -> None:
        self._callers: dict[str, Caller] = {}
        if owner is not None:
            self._add(owner, "the owner's token", OWNER, get_args(Role))
        for name, each in named.items():
            what = f"server.tokens.{name}: {each.token_env}"
            if name == OWNER or not env.get(each.token_env):
                problem = (
                    "is reserved. Rename it" if name == OWNER else "is not set. Set it in .env"
                )
                raise ConfigError(f"{what} {problem}.")
            self._add(env[each.token_env], what, name, each.role)
        if not self._callers:
            raise ConfigError("a server needs a token. Pass token=, or set server.tokens.")

    @property
    def secrets(self) -> list[str]:
        return list(self._callers)

    def caller(self, token: str) -> Caller | None:
        given = token.encode(errors="replace")
        found = [c for t, c in self._callers.items() if hmac.compare_digest(t.encode(), given)]
        return found[0] if found else None

    def named(self, name: str) -> Caller:
        return next(caller for caller in self._callers.values() if caller.name == name)

    def session_key(self, name: str, session: str) -> str | None:
        """Derived from the token, so replacing a token ends its sessions. None if no such token."""
        for token, caller in self._callers.items():
            if caller.name == name:
                return hmac.new(token.encode(), session.encode(), "sha256").hexdigest()
        return None

    def _add(self, token: str, what: str, name: str, roles: Iterable[Role]) -> None:
        if (
            len(token) < MIN_TOKEN_LENGTH
            or not (token.isascii() and token.isprintable())
            or " " in token
        ):
            raise ConfigError(
                f"{what} should be at least {MIN_TOKEN_LENGTH} ASCII characters, with no space. "
                "Make one with: openssl rand -hex 24"
            )
        if token in self._callers:
            raise ConfigError(f'{what} is also the token of "{self._callers[token].name}"')
        self._callers[token] = Caller(name, frozenset(roles))


def owners_token(folder: Path, env: Mapping[str, str], *, renew: bool = False) -> str:
    """The token is saved to a file, so that open pages still work after a server restart."""
    if given := env.get(TOKEN_VARIABLE):
        return given
    path = folder / ".covey" / "token"
    try:
        if renew or not (path.exists() and path.read_text().strip()):
            make_private_folder(path.parent)
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(secrets.token_urlsafe(24))
        return path.read_text().strip()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Set {TOKEN_VARIABLE} instead.") from None
