"""Finds the environment variables that `covey.yaml` needs and that are not set."""

from collections.abc import Mapping
from dataclasses import dataclass

from covey.journal.keyring import KEY_VARIABLE
from covey.project.settings import Settings
from covey.types.variables import VARIABLE, unset


@dataclass(frozen=True, slots=True)
class UnsetVariable:
    setting: str
    """The top-level key that needs the variable."""
    name: str

    def __str__(self) -> str:
        return f"{self.setting} needs {self.name}, which is not set"


def unset_variables(settings: Settings, env: Mapping[str, str]) -> list[UnsetVariable]:
    server = settings.server
    needed: list[tuple[str, str | None]] = [("encrypt", KEY_VARIABLE)] if settings.encrypt else []
    needed += [("server", token.token_env) for token in server.tokens.values()]
    needed += [("server", server.jwt.secret_env)] if server.jwt else []
    needed += [("triggers", t.webhook.secret_env) for t in settings.triggers.values() if t.webhook]
    for target in settings.notify:
        names = [*unset(VARIABLE.finditer(target.url), env), target.secret_env]
        needed += [("notify", name) for name in names]
    return [
        UnsetVariable(setting, name)
        for setting, name in dict.fromkeys(needed)
        if name and not env.get(name)
    ]
