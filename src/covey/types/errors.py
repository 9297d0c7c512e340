"""covey's exceptions, which all derive from `CoveyError`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches

from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a step or a run did not complete. `kind` is for programs, `message` for people."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, CoveyError):
            return cls(error.kind, str(error))
        if isinstance(error, BaseExceptionGroup):
            failures = [cls.of(each) for each in error.exceptions]
            messages = dict.fromkeys(failure.message for failure in failures)
            return cls(failures[0].kind, "; ".join(messages))
        return cls("error", f"{type(error).__name__}: {error}".removesuffix(": "))

    def __str__(self) -> str:
        return self.message


class CoveyError(Exception):
    """The root of covey's exceptions. `partial` is whatever work was done before the failure."""

    kind = "error"

    def __init__(self, message: str, *, kind: str | None = None, partial: Json = None) -> None:
        super().__init__(message)
        self.kind = kind or self.kind
        self.partial = partial


class ConfigError(CoveyError):
    """A mistake in a command, an argument or a project's files."""

    kind = "config"


class NotFound(ConfigError):
    """A run, a step or an approval that does not exist."""


class Taken(ConfigError):
    """A conflict: an id belongs to other work, or a question already has another answer."""


class JournalError(CoveyError):
    """The journal cannot be read or written."""

    kind = "journal"


class ToolError(CoveyError):
    """Raise this in a tool to tell the model what went wrong, in your own words."""

    kind = "tool"


class LoginRequired(ToolError):
    """A call was refused, and did nothing, because a person has to log in to its server."""

    kind = "login"


class PartlyDone(CoveyError):
    """An effect failed after it may have done some of its work, so a repeat needs approval."""


class NothingDone(CoveyError):
    """An effect failed and is known to have changed nothing, even if a timeout was the cause."""


class ModelError(CoveyError):
    """A model call failed. `retry_after` is the provider's own advice, in seconds."""

    kind = "model"

    def __init__(
        self,
        message: str,
        *,
        kind: str | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, kind=kind)
        self.retryable = retryable
        self.retry_after = retry_after


class TimedOut(CoveyError):
    """An agent or a group reached its own timeout, as opposed to a step inside it."""

    kind = "timeout"


class StepError(CoveyError):
    """A step did not complete.

    Callers get this whatever the step raised, so that they take the same path on a resume, when
    only the journal is left. In the process that saw the original error, that is `__cause__`.
    """

    step: str | None = None


class Rejected(StepError):
    """A person, a policy or a hook refused the step."""

    kind = "rejected"


class Conflict(StepError):
    """A change to a blackboard expected an older version, or changes to files overlap."""

    kind = "conflict"


def step_error(step: str, failure: Failure, partial: Json) -> StepError:
    kind = {Rejected.kind: Rejected, Conflict.kind: Conflict}.get(failure.kind, StepError)
    error = kind(failure.message, kind=failure.kind, partial=partial)
    error.step = step
    return error


def chain_of(
    error: BaseException, stop_at: Callable[[BaseException], bool] = lambda _: False
) -> Iterator[BaseException]:
    """`error` and everything that led to it, without those that `stop_at` picks or their causes."""
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen and not stop_at(each):
            seen.add(id(each))
            yield each
            waiting += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                waiting += each.exceptions


def unknown(what: str, name: str, known: Iterable[str], *, lists_choices: bool = True) -> str:
    """A sentence about a name that does not exist, with the closest name that does."""
    names = sorted(known)
    by_case = {each.casefold(): each for each in names}
    problem = f'unknown {what} "{name}".'
    if close := get_close_matches(name.casefold(), by_case, n=1):
        return f'{problem} Did you mean "{by_case[close[0]]}"?'
    if not names:
        return f"{problem} There are none."
    if not lists_choices:
        return problem
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"{problem} Choose from: {', '.join(names[:20])}{more}."
