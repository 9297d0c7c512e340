"""Agents as A2A cards, and runs as tasks, in the protocol's JSON."""

from collections.abc import Sequence

from covey import __version__
from covey.server.run_status import RunStatus
from covey.types.outcome import Outcome, Status, iso
from covey.types.values import Json, as_text, digest, displayed
from covey.workflows.patterns.supervisor.pattern import answer_in

VERSION = "1.0"
STATES: dict[Status, str] = {
    "running": "TASK_STATE_WORKING",
    "interrupted": "TASK_STATE_WORKING",
    "waiting": "TASK_STATE_INPUT_REQUIRED",
    "completed": "TASK_STATE_COMPLETED",
    "failed": "TASK_STATE_FAILED",
    "rejected": "TASK_STATE_REJECTED",
    "cancelled": "TASK_STATE_CANCELED",
}
_JSON = "application/json"


def card(name: str, description: str, url: str, skills: Sequence[Json]) -> Json:
    return {
        "name": name,
        "description": description or name,
        "version": __version__,
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": VERSION}
        ],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "securitySchemes": {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"token": {"list": []}}}],
        "defaultInputModes": ["text/plain", _JSON, "*/*"],
        "defaultOutputModes": ["text/plain", _JSON],
        "skills": skills,
    }


def skill(name: str, description: str, kind: str, schema: Json = None) -> Json:
    about = description or name
    if schema is not None:  # A card has no field for it.
        about += f"\nSend a data part that fits this JSON Schema: {as_text(schema)}"
    return {"id": name, "name": name, "description": about, "tags": [kind]}


def task(standing: RunStatus, preface: str = "") -> Json:
    outcome = standing.outcome
    return {
        "id": outcome.run,
        "contextId": context_of(standing),
        "status": _status(standing, preface),
        "artifacts": _artifacts(outcome),
        "metadata": {"usage": outcome.usage.to_json()},
    }


def context_of(standing: RunStatus) -> str:
    return standing.started.session or standing.outcome.run


def updates(standing: RunStatus) -> list[Json]:
    """Artifacts come first, since a client may stop reading at a final state."""
    ids = _ids(standing)
    made = [ids | {"artifact": each, "lastChunk": True} for each in _artifacts(standing.outcome)]
    status = {"statusUpdate": ids | {"status": _status(standing)}}
    return [*({"artifactUpdate": each} for each in made), status]


def working(standing: RunStatus, line: str, number: int) -> Json:
    message = _message(standing, [{"text": f"{line}\n"}], [standing.last.seq, number, line])
    status = {"state": STATES["running"], "message": message}
    return {"statusUpdate": _ids(standing) | {"status": status}}


def _status(standing: RunStatus, preface: str = "") -> Json:
    outcome, run = standing.outcome, standing.outcome.run
    status: Json = {"state": STATES[outcome.status], "timestamp": iso(standing.last.at)}
    if outcome.status == "waiting":
        asked = [each.to_json() for each in outcome.approvals]
        parts = [{"text": preface + _questions(outcome)}, _part({"approvals": asked})]
        # Clients tell by this id whether the question is still the one that they have answered.
        status["message"] = _message(standing, parts, [each["id"] for each in asked])
    elif standing.state == "interrupted":
        text = f"The run was interrupted. Unless a server takes it up: covey resume {run}"
        status["message"] = _message(standing, [{"text": text}], standing.last.seq)
    elif outcome.error:
        status["message"] = _message(standing, [{"text": str(outcome.error)}], standing.last.seq)
    return status


def _questions(outcome: Outcome) -> str:
    only = outcome.approvals[0].id if len(outcome.approvals) == 1 else None
    example = as_text({"approval": only or "ID", "approved": True})
    how = "Answer with just yes or no, or" if only else "Answer each"
    questions = [f"{each.agent} asks: {each.question}" for each in outcome.approvals]
    return "\n".join([*questions, f"{how} with a data part such as {example}."])


def _artifacts(outcome: Outcome) -> list[Json]:
    """Partial work is left out, since a client could take it for the answer."""
    if outcome.result is None or outcome.status not in ("completed", "rejected"):
        return []
    parts = [_part(answer_in(displayed(outcome.result)))]
    return [{"artifactId": "result", "name": "result", "parts": parts}]


def _part(value: Json) -> Json:
    return {"text": value} if isinstance(value, str) else {"data": value, "mediaType": _JSON}


def _message(standing: RunStatus, parts: list[Json], key: Json) -> Json:
    id = digest([standing.outcome.run, key])
    return _ids(standing) | {"messageId": id, "role": "ROLE_AGENT", "parts": parts}


def _ids(standing: RunStatus) -> Json:
    return {"taskId": standing.outcome.run, "contextId": context_of(standing)}
