"""What a crash test reports."""

import inspect
import linecache
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Literal, TypeAlias

from covey.types.values import Json

Kind: TypeAlias = Literal["write", "changed", "repeated", "skipped", "new", "failed", "result"]

_COVEY = str(Path(__file__).parents[2])
_LIBRARIES = (*{sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")}, "<")
_READ_IN_A_STEP = (
    "Read the time, random values and whatever else can change in a step, as in "
    '`await ctx.step("now", time.time, read_only=True)`.'
)
_RETURN_IT = (
    "A resume does not call a finished step's function again. Return what that function finds, "
    "and keep nothing in globals or closures."
)
_PATH = f"The code's path must depend only on its task and its steps' results. {_READ_IN_A_STEP}"
REMEDIES: dict[Kind, str] = {
    "write": "Move this into `await ctx.step(NAME, function)` or a tool, which runs once. "
    "Give a hook that only logs `watch=True`.",
    "changed": f"{_READ_IN_A_STEP} For an idempotency key, use `ctx.key`. Name each concurrent "
    "step after its item. Return values from steps, and keep none in globals or closures.",
    "repeated": f"The call's input differs on each resume. {_READ_IN_A_STEP}",
    "skipped": _PATH,
    "new": _PATH,
    "failed": _RETURN_IT,
    "result": _RETURN_IT,
}


@dataclass(frozen=True, slots=True)
class Line:
    """A line of the user's code."""

    file: str
    number: int

    @classmethod
    def among(cls, frames: Iterable[tuple[FrameType, int | None]]) -> "Line | None":
        """`frames` are innermost first. Code in an installed package counts if no other does."""
        in_a_library = None
        for frame, number in frames:
            line = cls(frame.f_code.co_filename, number or 0)
            if line.file.startswith(_COVEY):
                if in_a_library:  # Further out is only what called covey.
                    break
            elif not line.file.startswith(_LIBRARIES):
                return line
            elif "-packages" in line.file:
                in_a_library = line
        return in_a_library

    def quoting(self, name: str) -> "Line | None":
        """The first line that has `name` in quotes, in the function that begins at this line."""
        block = inspect.getblock(linecache.getlines(self.file)[self.number - 1 :])
        for number, text in enumerate(block, self.number):
            if f'"{name}"' in text or f"'{name}'" in text:
                return Line(self.file, number)
        return None

    def __str__(self) -> str:
        path = Path(self.file)
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{shown}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def await_stack(coroutine: Any) -> Iterator[tuple[FrameType, int | None]]:
    """The frames and lines of a suspended coroutine and of those it awaits, innermost first."""
    if frame := getattr(coroutine, "cr_frame", None):
        yield from await_stack(coroutine.cr_await)
        yield frame, frame.f_lineno


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    step: str
    problem: str
    where: str
    """`FILE:LINE`, or empty if the line is not known."""
    code: str
    remedy: str

    @classmethod
    def at(cls, line: Line | None, kind: Kind, step: str, problem: str) -> "Finding":
        return cls(kind, step, problem, str(line or ""), line.code if line else "", REMEDIES[kind])

    def to_json(self) -> Json:
        return asdict(self)

    def __str__(self) -> str:
        first, *details = self.problem.split("\n")
        rest = [*filter(None, [self.code]), *details, self.remedy]
        return "\n    ".join([f"{self.where or self.step}: {first}", *rest])


@dataclass(frozen=True, slots=True)
class CrashTest:
    run: str
    points: int
    """At how many points the run was stopped and resumed."""
    findings: list[Finding]
    notes: list[str]
    """What could not be tested, and how the record was adapted to today's code."""

    def to_json(self) -> Json:
        return asdict(self)
