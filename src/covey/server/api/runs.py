"""Routes that start, resume, signal, cancel, undo, fork and read runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response

from covey.journal.listing import Selection
from covey.reports.audit import trail
from covey.runtime.run_options import RunOptions
from covey.server import user_views, views
from covey.server.access import Caller
from covey.server.api import shapes
from covey.server.api.bodies import ExactRoute
from covey.server.depends import CanRun, CanView, Limit, Offset, ServiceDep
from covey.server.graph import graph_of
from covey.server.run_status import wait_until_settled
from covey.server.service import Service
from covey.types.bus import Interest
from covey.types.errors import ConfigError
from covey.types.outcome import Status
from covey.types.values import Json, encode

router = APIRouter(prefix="/runs", tags=["runs"], route_class=ExactRoute)


async def _wait_seconds(
    service: ServiceDep,
    wait: Annotated[
        float, Query(ge=0, le=3600, description="Seconds to wait for the run to end or to ask.")
    ] = 0,
) -> float:
    """Checked in a dependency, so that an overloaded server refuses before changing anything."""
    if wait:
        service.require_stream_capacity()
    return wait


Wait = Annotated[float, Depends(_wait_seconds)]


async def after_waiting(service: Service, run: str, wait: float) -> Any:
    if wait:
        await wait_until_settled(service, run, wait)
    return await views.run(service, run)


def user_response(view: Json, status: int = 200) -> Response:
    """An end user's view, which lacks fields that the route's response model requires."""
    return Response(encode(view), status, media_type="application/json")


async def _as_seen_by(
    caller: Caller, service: Service, run: str, wait: float = 0, status: int = 200
) -> Any:
    if caller.user is None:
        return await after_waiting(service, run, wait)
    await service.require_own(caller, run)
    if wait:
        await wait_until_settled(service, run, min(wait, caller.seconds_left or 0))
    return user_response(await user_views.run(service, run), status)


@router.post("", response_model=shapes.Run, status_code=201, responses={200: {"model": shapes.Run}})
async def start_run(
    body: shapes.Start, caller: CanRun, service: ServiceDep, response: Response, wait: Wait
) -> Any:
    """With an `id` that exists, this answers 200 and changes nothing, or 409 for another task."""
    sent = await service.send(caller, body.agent, body.prompt, body.options())
    response.status_code = 201 if sent.is_new else 200
    return await _as_seen_by(caller, service, sent.run, wait, response.status_code)


@router.get("", response_model=shapes.Runs)
async def list_runs(
    caller: CanView,
    service: ServiceDep,
    search: Annotated[str | None, Query(description="In ids, names, labels and tasks.")] = None,
    status: Annotated[list[Status] | None, Query()] = None,
    agent: str | None = None,
    user: str | None = None,
    session: str | None = None,
    label: Annotated[list[str] | None, Query(description="As KEY=VALUE.")] = None,
    parent: str | None = None,
    feedback: Annotated[shapes.FeedbackFilter | None, Query(description="By verdict.")] = None,
    before: str | None = None,
    limit: Limit = 50,
) -> Any:
    """Newest first."""
    if wrong := [each for each in label or () if "=" not in each]:
        raise ConfigError(f'the label "{wrong[0]}" should be KEY=VALUE')
    labels = dict(each.split("=", 1) for each in label or ())
    selection = Selection(
        statuses=status or (),
        agent=agent,
        user=user,
        session=session,
        labels=labels,
        parent=parent,
        before=before,
        search=search,
    )
    if feedback:  # The verdict may be another person's.
        caller.refuse_user("select by feedback")
    if caller.user is not None:
        return user_response(await user_views.runs(service, caller, selection, limit))
    return await views.runs(service, selection, limit, feedback)


@router.get("/{run}", response_model=shapes.Run)
async def get_run(run: str, caller: CanView, service: ServiceDep, wait: Wait) -> Any:
    return await _as_seen_by(caller, service, run, wait)


@router.post(
    "/{run}/resume",
    response_model=shapes.Run,
    status_code=202,
    responses={200: {"model": shapes.Run}},
)
async def resume_run(
    run: str,
    caller: CanRun,
    service: ServiceDep,
    response: Response,
    wait: Wait,
    body: shapes.Resume | None = None,
) -> Any:
    """With `last_event`, the same request again gets 200 and changes nothing, and another 409.

    To redo a step, or to keep an approved question, takes the role `approve` too.
    """
    body = body or shapes.Resume()
    is_new = await service.resume(caller, run, body.terms(), body.amendments(), body.last_event)
    response.status_code = 202 if is_new else 200
    return await after_waiting(service, run, wait)


@router.post("/{run}/cancel", response_model=shapes.Run)
async def cancel_run(run: str, caller: CanRun, service: ServiceDep) -> Any:
    """This is final. A run that has ended for good stays as it is."""
    await service.cancel(caller, run)
    return await _as_seen_by(caller, service, run)


@router.post(
    "/{run}/signals/{name}",
    response_model=shapes.Run,
    status_code=202,
    responses={200: {"model": shapes.Run}},
)
async def signal_run(
    run: str,
    name: str,
    caller: CanRun,
    service: ServiceDep,
    response: Response,
    wait: Wait,
    body: shapes.Signal | None = None,
) -> Any:
    """A signal with a known `id` gets 200 and changes nothing. A run that has ended gives 409."""
    body = body or shapes.Signal()
    is_new = await service.signal(caller, run, name, body.data, body.id)
    response.status_code = 202 if is_new else 200
    return await after_waiting(service, run, wait)


@router.post("/{run}/answer", response_model=shapes.Run, status_code=202)
async def answer_question(
    run: str, body: shapes.Reply, caller: CanRun, service: ServiceDep, wait: Wait
) -> Any:
    """Answers the run's question. In a session, a new run's message does that too."""
    options = RunOptions(input=body.input, id=body.id)
    await service.answer_question(caller, run, body.text, options, body.question)
    return await _as_seen_by(caller, service, run, wait, 202)


@router.post("/{run}/steer", response_model=shapes.Run, status_code=202)
async def steer_run(
    run: str, body: shapes.Steer, caller: CanRun, service: ServiceDep, wait: Wait
) -> Any:
    """The run's model gets the text before its next call. A run that has ended gives 409."""
    await service.steer(caller, run, body.text, body.id)
    return await _as_seen_by(caller, service, run, wait, 202)


@router.get("/{run}/undo")
async def plan_undo(run: str, service: ServiceDep) -> list[dict[str, Any]]:
    """The run's effects, newest first, each with its `undo` and its `status`."""
    return await service.runtime.undo(run, dry_run=True)


@router.post("/{run}/undo", response_model=shapes.Run)
async def undo_run(run: str, caller: CanRun, service: ServiceDep) -> Any:
    """Ends the run for good. Answers with the undo run, once that has ended or waits."""
    return await views.run(service, (await service.undo(caller, run)).run)


@router.post(
    "/{run}/fork",
    response_model=shapes.Run,
    status_code=201,
    responses={200: {"model": shapes.Run}},
)
async def fork_run(
    run: str, body: shapes.Fork, caller: CanRun, service: ServiceDep, response: Response, wait: Wait
) -> Any:
    """A new run that keeps the steps which had finished before `step`."""
    fork, is_new = await service.fork(caller, run, body.step, body.id, body.terms())
    response.status_code = 201 if is_new else 200
    return await after_waiting(service, fork, wait)


@router.get("/{run}/steps", response_model=shapes.Steps)
async def list_steps(
    run: str, service: ServiceDep, under: str | None = None, offset: Offset = 0, limit: Limit = 200
) -> Any:
    """The tree, parents first. Their times make the timeline."""
    return views.steps(await service.run_cache.get(run), offset, limit, under)


@router.get("/{run}/step", response_model=shapes.StepDetail, response_model_exclude_unset=True)
async def get_step(run: str, key: str, service: ServiceDep) -> Any:
    """With its exact `request` and `reply`, or `input` and `result`, and its attempts."""
    return views.step(await service.run_cache.get(run), key)


@router.get("/{run}/graph")
async def get_graph(run: str, service: ServiceDep) -> dict[str, Any] | None:
    """A workflow's `nodes` with their status, and `arrows` that say whether they were `taken`."""
    return graph_of(service, await service.run_cache.get(run))


@router.get("/{run}/todos")
async def list_todos(run: str, service: ServiceDep) -> list[dict[str, Any]]:
    return views.todos(await service.run_cache.get(run))


@router.get("/{run}/messages", response_model=shapes.Messages)
async def list_messages(
    run: str,
    service: ServiceDep,
    recipient: str | None = None,
    type: str | None = None,
    offset: Offset = 0,
    limit: Limit = 200,
) -> Any:
    published = (await service.run_cache.get(run)).state.messages.values()
    found = Interest(recipient, type).among(published)
    return {"messages": found[offset : offset + limit], "total": len(found)}


@router.get("/{run}/audit", response_model=shapes.Trail)
async def get_audit_trail(
    run: str, service: ServiceDep, offset: Offset = 0, limit: Limit = 1000
) -> Any:
    lines = trail(await service.store.events(run))
    return {
        "entries": [line.to_json() for line in lines[offset : offset + limit]],
        "total": len(lines),
    }
