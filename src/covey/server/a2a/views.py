"""Agents as A2A cards, and runs as tasks, in the protocol's JSON."""

from collections.abc import Sequence

from pydantic.alias_generators import to_camel

from covey import __version__
from covey.server.run_status import RunStatus
from covey.types.outcome import Outcome, Status, Wait, iso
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


def state_of(status: Status, waits: Sequence[Wait]) -> str:
    """No message can end a timer or send a signal, so those require no input."""
    asks = any(each.kind in ("approval", "question") for each in waits)
    return STATES["running" if status == "waiting" and not asks else status]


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
    if schema is not None:  # A card has no field for an input schema.
        about += f"\nSend a data part that fits this JSON Schema: {as_text(schema)}"
    return {"id": name, "name": name, "description": about, "tags": [kind]}


def task(run_status: RunStatus, preface: str = "") -> Json:
    outcome = run_status.outcome
    return {
        "id": outcome.run,
        "contextId": context_of(run_status),
        "status": _status(run_status, preface),
        "artifacts": _artifacts(outcome),
        "metadata": {"usage": {to_camel(k): v for k, v in outcome.usage.to_json().items()}},
    }


def context_of(run_status: RunStatus) -> str:
    return run_status.started.session or run_status.outcome.run


def updates(run_status: RunStatus) -> list[Json]:
    """Artifacts come first, since a client may stop reading at a final state."""
    ids = _ids(run_status)
    artifacts = [
        ids | {"artifact": each, "lastChunk": True} for each in _artifacts(run_status.outcome)
    ]
    status = {"statusUpdate": ids | {"status": _status(run_status)}}
    return [*({"artifactUpdate": each} for each in artifacts), status]


def working(run_status: RunStatus, line: str, number: int) -> Json:
    message = _message(run_status, [{"text": f"{line}\n"}], [run_status.last.seq, number, line])
    status = {"state": STATES["running"], "message": message}
    return {"statusUpdate": _ids(run_status) | {"status": status}}


def _status(run_status: RunStatus, preface: str = "") -> Json:
    outcome, run = run_status.outcome, run_status.outcome.run
    timestamp = str(iso(run_status.last.at)).replace("+00:00", "Z")
    status: Json = {"state": state_of(outcome.status, outcome.waits), "timestamp": timestamp}
    if outcome.status == "waiting" and outcome.questions:
        status["message"] = _question(run_status, preface)
    elif outcome.status == "waiting" and outcome.approvals:
        asked = [each.to_json() for each in outcome.approvals]
        parts = [{"text": preface + _approvals(outcome)}, _part({"approvals": asked})]
        # Clients use the message id to tell a new question from one they have answered.
        status["message"] = _message(run_status, parts, [each["id"] for each in asked])
    elif run_status.state == "interrupted":
        text = f"The run was interrupted. Unless a server takes it up: covey resume {run}"
        status["message"] = _message(run_status, [{"text": text}], run_status.last.seq)
    elif outcome.error:
        status["message"] = _message(
            run_status, [{"text": str(outcome.error)}], run_status.last.seq
        )
    elif outcome.status == "waiting" and outcome.waits:
        text = "\n".join(f"Waiting for {each}." for each in outcome.waits)
        parts = [{"text": text}, _part({"waits": [each.to_json() for each in outcome.waits]})]
        status["message"] = _message(run_status, parts, [each.id for each in outcome.waits])
    return status


def _question(run_status: RunStatus, preface: str) -> Json:
    """The oldest question, which the next message answers, and then any approvals."""
    outcome = run_status.outcome
    wait = next(each for each in outcome.waits if each.question)
    texts, data = [preface + str(wait.question)], {"question": wait.to_json()}
    if outcome.approvals:
        texts.append(_approvals(outcome))
        data["approvals"] = [each.to_json() for each in outcome.approvals]
    parts = [{"text": "\n\n".join(texts)}, _part(data)]
    return _message(run_status, parts, [wait.id, *(each.id for each in outcome.approvals)])


def _approvals(outcome: Outcome) -> str:
    accepts_yes_or_no = len(outcome.approvals) == 1 and not outcome.questions
    only = outcome.approvals[0].id if accepts_yes_or_no else None
    example = as_text({"approval": only or "ID", "approved": True})
    how = "Answer with just yes or no, or" if only else "Answer each"
    questions = [f"{each.agent} asks: {each.question}" for each in outcome.approvals]
    return "\n".join([*questions, f"{how} with a data part such as {example}."])


def _artifacts(outcome: Outcome) -> list[Json]:
    """Partial work is left out, since a client could take it for the answer."""
    if outcome.result is None or outcome.status not in ("completed", "rejected"):
        return []
    parts = [_part(answer_in(displayed(outcome.result)))]
    artifact: Json = {"artifactId": "result", "name": "result", "parts": parts}
    if outcome.citations:  # Not as a part, which a client would take for more of the result.
        artifact["metadata"] = {"citations": [each.to_json() for each in outcome.citations]}
    return [artifact]


def _part(value: Json) -> Json:
    return {"text": value} if isinstance(value, str) else {"data": value, "mediaType": _JSON}


def _message(run_status: RunStatus, parts: list[Json], key: Json) -> Json:
    id = digest([run_status.outcome.run, key])
    return _ids(run_status) | {"messageId": id, "role": "ROLE_AGENT", "parts": parts}


def _ids(run_status: RunStatus) -> Json:
    return {"taskId": run_status.outcome.run, "contextId": context_of(run_status)}
