"""An evaluation's report, its list of cases, and the page that compares the trials of one case."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from covey.execution.screening import shown_value
from covey.execution.step_state import StepState
from covey.journal.listing import Selection
from covey.reports.tree import facts
from covey.runtime.evaluation import summaries
from covey.runtime.evaluation.checks import is_call
from covey.runtime.evaluation.recorded import STUBBED
from covey.runtime.evaluation.report import shown_trial
from covey.server import views
from covey.server.depends import ServiceDep
from covey.server.pages.diffs import word_diff
from covey.server.pages.paging import paginate
from covey.server.pages.rendering import render
from covey.server.run_cache import CachedRun
from covey.server.service import Service
from covey.types.errors import NotFound
from covey.types.evaluation import EVALUATION
from covey.types.outcome import Status
from covey.types.values import Json

router = APIRouter()

CASES = 50
CALLS = 50


@router.get("/runs/{id}/cases/{number}")
async def case_page(
    id: str,
    number: int,
    request: Request,
    service: ServiceDep,
    repeat: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """`number` is the case's place in the list, since its id may hold a secret.

    Without `repeat`, each variant shows its first failed trial.
    """
    cached = await service.run_cache.get(id)
    if (cached.info.agent, cached.info.status) != (EVALUATION, "completed"):
        raise NotFound(f"run {id} is not an evaluation that has completed")
    report = cached.outcome.result
    cases, repeats = _cases(report), report.get("repeat", 1)
    if not 1 <= number <= len(cases):
        raise NotFound(f"the evaluation {id} has no case {number}: it lists {len(cases)}")
    if repeat > repeats:
        raise NotFound(f"the evaluation {id} has no repeat {repeat}: it has {repeats}")
    case = cases[number - 1]
    columns = [
        await _column(service, id, name, case["variants"][name], repeat) for name in _names(report)
    ]
    first, *others = columns
    for each in others:
        if first["turns"] and each["turns"]:
            # Masked first: a secret that the diff has split would no longer match.
            results = [column["turns"][-1]["result"] for column in (first, each)]
            each["diff"] = word_diff(*service.services.secrets.mask(results))
    return await render(
        request,
        "case.html",
        evaluation=id,
        case=case["case"],
        number=number,
        total=len(cases),
        offset=(number - 1) // CASES * CASES,
        repeat=repeat,
        repeats=repeats,
        columns=columns,
    )


def summary(report: Json) -> Json:
    header, rows = summaries.table(report)
    return {
        "header": header,
        "rows": [*zip(report["variants"], rows, strict=True)],
        "comparisons": [
            (each["verdict"], summaries.comparison_text(each))
            for each in report.get("comparisons", ())
        ],
        "remarks": [*summaries.remarks(report | {"comparisons": ()})],
    }


def case_list(report: Json, offset: int) -> Json:
    cases, names = _cases(report), _names(report)
    shown, position = paginate(cases, offset, CASES)
    rows = [
        {"case": each["case"], "cells": [_tally(each["variants"][name]) for name in names]}
        for each in shown
    ]
    return position | {"names": names, "rows": rows, "unlisted": report["cases"] - len(cases)}


def _names(report: Json) -> list[str]:
    return [each["name"] for each in report["variants"]]


def _cases(report: Json) -> list[Json]:
    """First those on which the variants differ, then others with a failure, then the rest."""
    if "results" not in report:  # An earlier release stored only the cases with a failure.
        return [
            each | {"variants": {name: [trial] for name, trial in each["variants"].items()}}
            for each in (*report["differences"], *report["failed_by_all"])
        ]

    def rank(case: Json) -> tuple[bool, bool]:
        failures = {sum(not e["passed"] for e in trials) for trials in case["variants"].values()}
        return len(failures) == 1, failures == {0}

    return sorted(report["results"], key=rank)


def _tally(trials: Sequence[Json]) -> Json:
    passed = sum(each["passed"] for each in trials)
    return {"passed": passed, "of": len(trials), "why": shown_trial(trials)["why"]}


async def _column(
    service: Service, evaluation: str, name: str, trials: Sequence[Json], repeat: int
) -> Json:
    trial = trials[repeat - 1] if repeat else shown_trial(trials)
    return {
        "name": name,
        "tally": _tally(trials),
        "trial": trial,
        "repeat": trials.index(trial) + 1,
        "turns": await _turns(service, evaluation, trial["run"]),
        "diff": None,
    }


async def _turns(service: Service, evaluation: str, last: str) -> list[Json]:
    """Oldest first, and empty if the trial has been purged. A report names only the last turn."""
    found = await service.store.runs(Selection([last], parent=evaluation))
    if found and found[0].session:
        found = await service.store.runs(Selection(session=found[0].session, parent=evaluation))
    return [_turn(await service.run_cache.get(each.run)) for each in reversed(found)]


def _turn(cached: CachedRun) -> Json:
    outcome = cached.outcome.to_json()
    steps = (each for each in cached.state.top.walk() if each.status != "new" and is_call(each))
    calls = sorted(steps, key=lambda each: each.first_seq)
    return views.task(cached.state) | {
        "run": cached.info.run,
        "status": outcome["status"],
        "result": outcome["result"],
        "calls": [_call(each, cached.info.status) for each in calls[:CALLS]],
        "call_count": len(calls),
    }


def _call(step: StepState, run: Status) -> Json:
    """With the arguments that the agent asked for, since a case's checks read those."""
    return facts(step, run) | {
        "arguments": step.input,
        "result": shown_value(step, include_unchecked=False),
        "is_stubbed": STUBBED in (step.notes or ()),
    }
