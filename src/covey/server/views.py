"""What the page shows and the API returns, as JSON."""

import difflib
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice

from covey.execution.middleware.approval import correction_notice
from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.execution.screening import shown_task
from covey.execution.step_state import StepState
from covey.execution.undo import UNDO_SUFFIX
from covey.journal import board_audit
from covey.journal.boards import OF_A_RUN
from covey.journal.listing import RunInfo, Selection
from covey.project.problems import diagnostics_of
from covey.reports import tree
from covey.reports.feedback import feedback_on, runs_with_feedback, verdict_of
from covey.runtime.inventory import list_agents
from covey.server.run_cache import CachedRun
from covey.server.service import BUILT_IN, Service
from covey.types.errors import NotFound
from covey.types.evaluation import EVALUATION
from covey.types.events import RunEnded
from covey.types.outcome import Approval, iso
from covey.types.values import Json, as_text, clip, plain

MAX_DIFF_LINES = 2000
MAX_FORKS = 20


async def runs(
    service: Service, selection: Selection, limit: int, verdict: str | None = None
) -> Json:
    """One page of runs. Pass its `next` as `before` to get the following page."""
    if selection.before and not await service.store.runs(Selection([selection.before])):
        raise NotFound(
            f'before: unknown run "{selection.before}". If it was purged, begin at the first page.'
        )
    selection = replace(selection, limit=limit + 1)
    if verdict is None:
        found = await service.store.runs(selection)
    else:
        found = await runs_with_feedback(service.store, selection, verdict)
    listed = await summaries(service, found[:limit])
    return {"runs": listed, "next": found[limit - 1].run if found[limit:] else None}


async def summaries(service: Service, found: list[RunInfo]) -> list[Json]:
    waits = await service.store.open_waits([each.run for each in found])
    return [
        each.to_json()
        | {"title": each.title, "parent": each.parent}
        | {"waits": [wait.to_json() for wait in waits[each.run]]}
        for each in found
    ]


async def run(service: Service, id: str) -> Json:
    still_open = await service.store.approvals(id)
    undos = await service.store.runs(Selection([id + UNDO_SUFFIX]))
    forks = await service.store.runs(Selection(forked_from=id, limit=MAX_FORKS))
    cached = await service.run_cache.get(id)
    if cached.state.started.has_deps:
        await service.check_deps(id)
    started, info = cached.state.started, cached.info
    budget = cached.state.terms.budget
    usd, outcome = budget.get("usd"), cached.outcome
    if stuck := service.feed.stuck_at(id, cached.state.seq):
        outcome = replace(outcome, error=stuck.why)
    return (
        info.to_json()
        | outcome.to_json()
        | task(cached.state)
        | {
            "title": info.title,
            "parent": info.parent,
            "forked_from": started.forked_from,
            "forks": [each.run for each in forks],
            "failed_step": _failed_step(cached.state) if outcome.error else None,
            "undo": next((each.run for each in undos), None),
            "by": started.by,
            "approvals": [*map(approval, still_open)],
            "changes": [
                {"step": key, "diff": each.diff, "new_step": each.new_key}
                for key, each in cached.state.changes.items()
            ],
            "budget": {"usd": None if usd is None else float(usd), "tokens": budget.get("tokens")},
            "working_seconds": cached.working_seconds(),
            "last_event": cached.state.seq,
            "sources": [*map(asdict, cached.taint.sources)],
            "citations": [each.to_json() for each in outcome.citations],
        }
    )


def task(state: RunState) -> Json:
    shown = shown_task(state)
    files = [each["name"] for each in shown.get("files", ())]
    return {"prompt": shown.get("prompt", ""), "input": shown.get("input"), "files": files}


async def feedback(service: Service, run: str) -> Json:
    cached = await service.run_cache.get(run)
    found = await feedback_on(service.store, run, [cached.state.started, *cached.approval_events])
    return {"feedback": [each.to_json() for each in found], "verdict": verdict_of(found)}


def steps(cached: CachedRun, offset: int, limit: int, under: str | None) -> Json:
    """A page of the tree, parents first."""
    shown = steps_under(cached, under)
    page = [_step(cached, step) for step in shown[offset : offset + limit]]
    return {"steps": page, "total": len(shown), "offset": offset}


def steps_under(cached: CachedRun, key: str | None) -> list[StepState]:
    top = cached.state.top if key is None else tree.find_step(cached.state, key)
    return [step for step in top.walk() if step.status != "new"]


def step(cached: CachedRun, key: str) -> Json:
    found = tree.find_step(cached.state, key)
    return _step(cached, found) | tree.detail(found, cached.info.status, include_unchecked=False)


def todos(cached: CachedRun) -> list[Json]:
    """The latest to-do list of each agent that has one."""
    latest = {
        step.parent: step.exact_input["todos"]
        for step in cached.state.top.walk()
        if (step.action, step.name, step.status) == ("tool", "todowrite", "completed")
        and "todos" in step.exact_input
    }
    return [
        {"step": by.key, "agent": by.name, "todos": items} for by, items in latest.items() if by
    ]


def approval(asked: Approval) -> Json:
    return asked.to_json() | {"diff": _diff(asked)}


async def approvals(service: Service, run: str | None, offset: int, limit: int) -> Json:
    found = await service.store.approvals(run, offset, limit)
    return {"approvals": [*map(approval, found)], "total": await service.store.count_approvals(run)}


async def blackboards(service: Service) -> dict[str, int]:
    """Key counts of the shared blackboards. Per-run blackboards are too many to list."""
    counts = await service.runtime.blackboards()
    return {name: count for name, count in counts.items() if not name.startswith(OF_A_RUN)}


async def entries(service: Service, board: str, prefix: str, offset: int, limit: int) -> Json:
    listed = await service.runtime.blackboard(board).list(prefix)
    redact = service.services.secrets.redact
    # Match on the redacted key, or prefix searches could reveal a secret character by character.
    found = [entry for entry in listed if redact(entry.key).startswith(prefix)]
    page = [entry.to_json() for entry in found[offset : offset + limit]]
    return {"entries": page, "total": len(found)}


async def board_audit_trail(service: Service, board: str, offset: int, limit: int) -> Json:
    await service.runtime.blackboard(board).controls()  # Raises if the name is not valid.
    return await service.store.read(lambda db: board_audit.page(db, board, offset, limit))


async def agents(service: Service) -> list[Json]:
    """The project's agents, followed by the built-in agents that anyone can start."""
    registry, listed = service.services.registry, await list_agents(service.services)
    for name in BUILT_IN:
        about = {"name": name, "description": registry.agent(name).description}
        listed.append(about | {"kind": traits_of(registry.agent(name)).kind, "tools": []})
    for each in listed:
        agent = None if each["name"].endswith(":*") else registry.find(each["name"])
        traits, source = agent and traits_of(agent), registry.sources.get(each["name"])
        each["input_schema"] = traits and traits.input_schema
        each["output_schema"] = traits and traits.output_schema
        each["file"] = source and source.name
    return listed


async def own_agents(service: Service) -> list[Json]:
    """The project's current agents, without built-in agents and wildcard names."""
    listed = await agents(service)
    return [a for a in listed if a["name"] not in BUILT_IN and not a["name"].endswith(":*")]


def project(service: Service) -> Json:
    problems = [
        m for each in service.services.registry.problems for m in diagnostics_of(each.message)
    ]
    return {
        "name": service.services.config.folder.name,
        "problems": [*map(asdict, problems)],
        "needs_restart": service.reloader.needs_restart if service.reloader else [],
    }


async def spend(service: Service, days: float | None) -> list[Json]:
    since = 0 if days is None else service.store.clock.now() - days * 86400
    return await service.store.spend(since)


async def evaluations(service: Service, before: str | None, limit: int) -> Json:
    page = await runs(service, Selection(agent=EVALUATION, before=before), limit)
    return page | {"runs": [await with_report(service, each) for each in page["runs"]]}


async def with_report(service: Service, summary: Json) -> Json:
    """An evaluation's summary, with its `report` or the `error` that stopped the evaluation."""
    _, last = await service.store.ends(summary["run"]) or (None, None)
    outcome = last.outcome if isinstance(last, RunEnded) else None
    return summary | {
        "report": outcome.result if outcome and outcome.status == "completed" else None,
        "error": outcome and outcome.error and asdict(outcome.error),
    }


async def conversation(service: Service, session: str, user: str | None) -> list[Json]:
    turns = await service.runtime.history(session, user=user)
    return [
        plain(turn)
        | {"started_at": iso(turn.started_at), "citations": [e.to_json() for e in turn.citations]}
        for turn in turns
    ]


def _step(cached: CachedRun, step: StepState) -> Json:
    decisions = [{"topic": each.topic, **each.data} for each in cached.decisions.get(step.key, ())]
    return tree.facts(step, cached.info.status) | {
        "depth": step.key.count("/"),
        "about": _about(step),
        "span": [cached.working_seconds(step.started_at), cached.working_seconds(step.ended_at)],
        "retry_count": len(step.retries),
        "corrected": bool(correction_notice(step)),
        "decisions": decisions,
        "sources": [*map(asdict, step.taint.sources)],
    }


def _failed_step(state: RunState) -> str | None:
    """The innermost step that the run's error came from. A spent budget fails no step."""
    step, found = state.root, None
    while step and step.error:
        found, step = step.key, next((state.steps.get(key) for key in step.causes), None)
    return found


def _about(step: StepState) -> str:
    """A short summary that distinguishes a step from others with the same name."""
    given = step.exact_input
    if not isinstance(given, dict) or step.action == "model":
        return ""
    if (step.action, step.name) == ("tool", "todowrite") and isinstance(step.value, str):
        return clip(step.value, 100)
    words = {"agent": [given.get("prompt", "")], "approval": [given.get("question", "")]}
    shown = words.get(step.action) or given.get("args", given.values())
    return clip(" ".join(as_text(each)[:400] for each in islice(_listed(shown), 5)), 100)


def _listed(values: Json) -> Iterator[Json]:
    return iter([values] if isinstance(values, str | int | float | None) else values)


def _diff(asked: Approval) -> str | None:
    """A diff of the text that an `edit` call replaces. The file itself may have changed since."""
    data = asked.data if asked.tool == "edit" and isinstance(asked.data, dict) else {}
    old, new, path = (data.get(key) for key in ("old", "new", "path"))
    if not (isinstance(old, str) and isinstance(new, str)):
        return None
    before, after = old.split("\n"), new.split("\n")
    if len(before) + len(after) > MAX_DIFF_LINES:  # Matching them up would take too long.
        return "\n".join([*(f"-{line}" for line in before), *(f"+{line}" for line in after)])
    return "\n".join(difflib.unified_diff(before, after, str(path), str(path), lineterm="", n=20))
