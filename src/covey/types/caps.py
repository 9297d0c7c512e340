"""`budgets`: caps on what many runs spend together within a window of time."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, Field, StrictFloat, model_validator

from covey.types.durations import MAX_LIFETIME, parse_age
from covey.types.limits import Budget
from covey.types.values import digest


def _window(given: float | str) -> float | str:
    if not 1 <= parse_age(given).total_seconds() <= MAX_LIFETIME:
        raise ValueError("should be at least a second, such as 1h or 1d")
    return given


class Cap(Budget):
    """A budget that holds across runs, for any stretch of time as long as its window."""

    per: Annotated[str, Field(pattern=r"^(user|session|label\..+)$")] | None = None
    """`user`, `session` or `label.NAME`, for one budget each. By default all runs share one."""
    window: Annotated[StrictFloat | str, AfterValidator(_window)]
    """Seconds, or a duration such as 1d."""

    @model_validator(mode="after")
    def _has_an_amount(self) -> Self:
        if not self:
            raise ValueError("should have usd or tokens")
        return self

    @property
    def seconds(self) -> float:
        return parse_age(self.window).total_seconds()

    def holder(
        self, user: str | None, session: str | None, labels: Mapping[str, str]
    ) -> str | None:
        """Whose budget a run draws on, in words. None if the run lacks what `per` names."""
        if self.per is None:
            return "all runs"
        if self.per == "user":
            return None if user is None else f'user "{user}"'
        if self.per == "session":
            return None if session is None else f'session "{session}"'
        name = self.per.removeprefix("label.")
        return f"label {name}={labels[name]}" if name in labels else None

    def account(self, holder: str, user: str | None) -> str:
        """The amounts are no part of it, so a cap that is raised keeps what was spent."""
        owner = user if self.per in ("user", "session") else None
        return f"{account_prefix(owner)}{digest([holder, self.seconds], 16)}"


def account_prefix(user: str | None) -> str:
    """What the accounts of one user's caps start with, so that they can be erased."""
    return f"cap:{digest([user], 16)}:"
