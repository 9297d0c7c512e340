"""Scorers and judges: the checks of a trial that are code or another agent."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from covey.agents.output import values_in
from covey.execution.threads import invoke
from covey.runtime.evaluation.checks import Transcript
from covey.types.errors import ConfigError, CoveyError, Failure
from covey.types.outcome import Outcome
from covey.types.values import InexactJson, Json, plain

Scorer: TypeAlias = Callable[[Transcript], object]
"""Returns a boolean or a number, or uses `assert`. It may be a coroutine function."""

JUDGE_PROMPT = (
    "Judge whether `result` is a good answer to `prompt` and `input`, going by `expected` if there "
    'is one. Answer with JSON: {"pass": true or false, "reason": "one sentence"}.'
)


class NoVerdict(CoveyError):
    """A trial could not be judged. This counts against no variant, and a resume can fix it."""

    kind = "evaluation"


def name_of(scorer: Scorer) -> str:
    if not callable(scorer):
        raise ConfigError(f"a scorer should be a function, not {scorer!r}")
    return str(getattr(scorer, "__name__", type(scorer).__name__))


async def score(
    scorers: Sequence[Scorer], transcript: Transcript
) -> tuple[dict[str, float], str | None]:
    """Each scorer's number, and why the trial fails, if it does. A number fails no trial."""
    scores, reasons = {}, []
    for scorer in scorers:
        name, reason = name_of(scorer), ""
        try:
            given = await invoke(partial(scorer, transcript))
        except AssertionError as error:
            given, reason = False, str(error)
        except Exception as error:
            case, cause = transcript.case.id, Failure.of(error)
            raise NoVerdict(f'the scorer {name} failed on the case "{case}": {cause}') from error
        given = True if given is None and _uses_assert(scorer) else given
        if not (isinstance(given, int | float) and math.isfinite(given)):
            raise NoVerdict(f"the scorer {name} should return a boolean or a number, not {given!r}")
        scores[name] = float(given)
        if given is False:
            reasons.append(f"the scorer {name} said no" + f": {reason}" * bool(reason))
    return scores, next(iter(reasons), None)


def _uses_assert(scorer: Scorer) -> bool:
    """Otherwise None is more likely a search that found nothing, or a missing `return`."""
    with suppress(OSError, TypeError):
        return "assert" in inspect.getsource(scorer)
    return True


def question_for_judge(transcript: Transcript) -> Json:
    case = transcript.case
    *earlier, last = case.messages
    shown = {"prompt": last.prompt, "input": last.input, "expected": case.expected}
    context = {
        "earlier_messages": [*case.history, *({"role": "user", "text": e.prompt} for e in earlier)],
        "unexpected": case.unexpected,
        "note": case.note,
        "calls": transcript.calls if case.run or case.has("tools") else None,
    }
    return shown | {"result": transcript.result} | {k: v for k, v in context.items() if v}


def verdict_in(judgement: Outcome) -> tuple[bool, str] | None:
    """Whether the judge passed the trial, and why. None if the judge did not say."""
    answer = plain(judgement.result)
    if isinstance(answer, str):
        with suppress(InexactJson):
            answer = next(iter(values_in(answer)), answer)
    if not isinstance(answer, dict):
        answer = {"pass": answer}
    if judgement.status != "completed" or not isinstance(answer.get("pass"), bool):
        return None
    return answer["pass"], str(answer.get("reason") or "")
