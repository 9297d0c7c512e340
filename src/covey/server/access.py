"""Tokens, and what their holders may do."""

import hmac
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from covey.journal.sqlite.files import make_private_folder
from covey.project.server import Role, TokenSettings
from covey.server.problems import Refused
from covey.types.errors import ConfigError

OWNER = "owner"
VARIABLE = "COVEY_TOKEN"
MIN_TOKEN_LENGTH = 16


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    roles: frozenset[Role]
    user: str | None = None

    def may_use(self, agent: str) -> bool:
        return True

    def may(self, role: Role) -> bool:
        return role == "view" or role in self.roles

    def require(self, role: Role, purpose: str = "") -> None:
        if not self.may(role):
            why = f", which it takes {purpose}" if purpose else ""
            raise Refused(403, "role", f'the token "{self.name}" lacks the role {role}{why}')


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
    if given := env.get(VARIABLE):
        return given
    path = folder / ".covey" / "token"
    try:
        if renew or not (path.exists() and path.read_text().strip()):
            make_private_folder(path.parent)
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(secrets.token_urlsafe(24))
        return path.read_text().strip()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Set {VARIABLE} instead.") from None
