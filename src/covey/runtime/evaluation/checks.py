"""What a trial did, and whether that meets its case."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.runtime.evaluation.cases import CallPattern, Case, Turn
from covey.runtime.evaluation.recorded import STUBBED
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.values import Json, as_text, clip, decode, plain
from covey.workflows.expression import ConditionError, Expression
from covey.workflows.namespace import Namespace


@dataclass(frozen=True, slots=True)
class Transcript:
    """What one variant did with one case. A scorer gets this."""

    case: Case
    variant: str
    outcome: Outcome
    """The outcome of the last turn, with the usage of all turns."""
    calls: list[Json]
    """Each `{tool, arguments, status, result}`, with the arguments that the agent asked for."""
    agents: list[str]
    turns: int
    """The number of model calls."""
    stubbed: list[str]
    """The tools whose calls got a stub, since nothing was recorded for them."""

    @classmethod
    def of(
        cls, case: Case, variant: str, outcome: Outcome, runs: Sequence[RunState]
    ) -> "Transcript":
        steps = [step for run in runs for step in _in_order(run.top.walk())]
        calls = [*filter(is_call, steps)]
        return cls(
            case,
            variant,
            outcome,
            [_call_json(each) for each in calls],
            [*dict.fromkeys(each.name for each in steps if each.action == "agent")],
            sum(each.action == "model" for each in steps),
            [each.name for each in steps if STUBBED in (each.notes or ())],
        )

    @property
    def result(self) -> Any:
        return self.outcome.result

    @property
    def tools(self) -> list[str]:
        return [each["tool"] for each in self.calls]

    @property
    def cost(self) -> float | None:
        """In dollars. None if a model has no known price."""
        cost: float | None = self.outcome.usage.to_json()["cost_usd"]
        return cost

    def names(self) -> dict[str, Json]:
        """What a condition can read, besides the task and the result."""
        return {
            "calls": self.calls,
            "tools": self.tools,
            "arguments": {each["tool"]: each["arguments"] for each in self.calls},
            "counts": dict(Counter(self.tools)),
            "agents": self.agents,
            "cost": self.cost,
            "turns": self.turns,
            "stubbed": self.stubbed,
        }


def is_call(step: StepState) -> bool:
    """Whether this is a tool's call or a `ctx.step`, as opposed to a step that covey makes."""
    if step.action == "step" and step.parent:
        return step.parent.is_user_code and "args" in (step.input or ())
    return step.action == "tool"


def _in_order(steps: Iterable[StepState]) -> list[StepState]:
    return sorted((each for each in steps if each.status != "new"), key=lambda e: e.first_seq)


def _call_json(step: StepState) -> Json:
    is_refused = step.error and step.error.kind in ("arguments", "rejected") and not step.answers
    status = "refused" if is_refused else step.status
    result = None if step.error else step.value
    return {"tool": step.name, "arguments": step.input, "status": status, "result": result}


def failures(
    turn: Turn, task: Task, transcript: Transcript, *, common_condition: str | None, has_judge: bool
) -> Iterator[str]:
    """Why the checks of a turn or a case do not hold."""
    result = plain(transcript.result)
    conditions = [Expression.parse(each) for each in (turn.expect, common_condition) if each]
    # With a judge, or a condition that reads `expected`, the result need not equal `expected`.
    is_read = any(path[0] == "expected" for each in conditions for path in each.paths())
    is_exact = turn.has("expected") and not (is_read or has_judge)
    if is_exact and (difference := mismatch_with(turn.expected, result)):
        yield difference
    if turn.has("unexpected") and not mismatch_with(turn.unexpected, result):
        yield f"result is {clip(as_text(result), 200)}, which is known to be wrong"
    for pattern in turn.expected_calls:
        if all(each["status"] == "refused" for each in _matching(pattern, transcript)):
            yield f"{pattern.tool} was not called{_with(pattern)}{_near_miss(pattern, transcript)}"
    for pattern in turn.unexpected_calls:
        if _matching(pattern, transcript):
            yield f"{pattern.tool} was called{_with(pattern)}"
    extras, names = {"result": result, "expected": turn.expected}, transcript.names()
    counted = (path[1] for each in conditions for path in each.paths() if path[:-1] == ["counts"])
    names["counts"] = dict.fromkeys(counted, 0) | names["counts"]
    for condition in conditions:
        try:
            namespace = Namespace(
                task, {}, extras=extras, fallbacks=[result, names, {"run": names}]
            )
            if not condition.holds(namespace):
                yield f"{condition.text} does not hold"
        except ConditionError as error:
            yield str(error)


def _matching(pattern: CallPattern, transcript: Transcript) -> list[Json]:
    calls = (each for each in transcript.calls if each["tool"] == pattern.tool)
    return [each for each in calls if not mismatch_with(pattern.arguments, each["arguments"])]


def _near_miss(pattern: CallPattern, transcript: Transcript) -> str:
    if _matching(pattern, transcript):
        return ", except in a call that was refused"
    others = [each["arguments"] for each in transcript.calls if each["tool"] == pattern.tool]
    return f", but with {clip(as_text(others[-1]), 200)}" if others else ""


def _with(pattern: CallPattern) -> str:
    return f" with {clip(as_text(pattern.arguments), 200)}" if pattern.arguments else ""


def mismatch_with(expected: Json, result: Json, path: str = "result") -> str | None:
    """How `result` differs from `expected`, whose mappings may leave keys out."""
    if isinstance(expected, dict) and isinstance(result, dict):
        for key, value in expected.items():
            if key not in result:
                return f"{path}.{key} is missing"
            if difference := mismatch_with(value, result[key], f"{path}.{key}"):
                return difference
        return None
    if isinstance(expected, list) and isinstance(result, list) and len(expected) == len(result):
        for index, item in enumerate(expected):
            if difference := mismatch_with(item, result[index], f"{path}[{index}]"):
                return difference
        return None
    if isinstance(expected, str) and not isinstance(result, str):
        with contextlib.suppress(ValueError):  # A table's cells are text: "7.0" is 7, "TRUE" true.
            expected = decode(expected.lower() if isinstance(result, bool) else expected)
    if isinstance(expected, str) and isinstance(result, str):
        expected, result = expected.strip(), result.strip()
    same = expected == result and isinstance(expected, bool) == isinstance(result, bool)
    return None if same else f"{path} is {as_text(result)[:200]}, not {as_text(expected)[:200]}"
