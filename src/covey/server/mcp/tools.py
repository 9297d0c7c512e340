"""Agents as MCP tools, and outcomes as their results, in the protocol's JSON."""

import re
from collections.abc import Sequence

from covey.server.run_status import RunStatus
from covey.types.images import split_images
from covey.types.messages import File
from covey.types.outcome import Outcome
from covey.types.schema import mismatch
from covey.types.values import Json, as_text, digest
from covey.workflows.patterns.supervisor.pattern import answer_in

GET_RUN, ANSWER = "covey_get_run", "covey_answer"
MAX_WAIT = 3600

# MCP allows more names, but clients pass tool names to model providers, which are stricter.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas")
_VALUES = ("const", "enum", "default", "examples")

GET_RUN_TOOL = {
    "name": GET_RUN,
    "description": "Get the outcome of a run that was waiting, or still under way.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "run": {"type": "string", "description": "The run's id."},
            "wait": {
                "type": "number",
                "minimum": 0,
                "maximum": MAX_WAIT,
                "description": "Seconds to wait for it to end. Default: 0.",
            },
        },
        "required": ["run"],
        "additionalProperties": False,
    },
    "annotations": {"readOnlyHint": True},
}
ANSWER_TOOL = {
    "name": ANSWER,
    "description": "Give the user's answer to a run's question, and get the run's outcome.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "run": {"type": "string", "description": "The run's id."},
            "question": {"type": "string", "description": "The question's id."},
            "text": {"type": "string", "description": "The answer."},
        },
        "required": ["run", "question", "text"],
        "additionalProperties": False,
    },
    "annotations": {"idempotentHint": True},
}


def tool_name(agent: str) -> str:
    """The name depends only on this agent, so editing other agents never changes its meaning."""
    if _NAME.fullmatch(agent) and agent not in (GET_RUN, ANSWER):
        return agent
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', agent)[:55]}_{digest(agent, 4)}"


def tool_of(agent: Json) -> Json:
    return {
        "name": tool_name(agent["name"]),
        "title": agent["name"],
        "description": agent["description"] or f"Runs the agent {agent['name']}.",
        "inputSchema": _arguments(agent["input_schema"]),
    }


def result_of(run_status: RunStatus) -> Json:
    data = run_status.outcome.to_json()
    images: tuple[File, ...] = ()
    if run_status.state == "completed":
        rest, images = split_images(answer := answer_in(data["result"]))
        text = "\n".join(map(as_text, rest)) if images else as_text(answer)
    else:  # In both the text and the data, since some MCP hosts show the model only one.
        text = data["message"] = _status_message(run_status)
    is_error = run_status.state in ("failed", "rejected", "cancelled", "stuck")
    return _result(text, data, images, is_error=is_error)


def refusal(kind: str, message: str) -> Json:
    return _result(message, {"error": {"kind": kind, "message": message}}, is_error=True)


def _result(text: str, data: Json, images: Sequence[File] = (), *, is_error: bool) -> Json:
    content = [{"type": "text", "text": text}] if text or not images else []
    content += [{"type": "image", "data": e.base64, "mimeType": e.media_type} for e in images]
    return {"content": content, "structuredContent": data, "isError": is_error}


def _status_message(run_status: RunStatus) -> str:
    outcome, run = run_status.outcome, run_status.outcome.run
    later = f'call {GET_RUN} with the run "{run}". Calling the agent again would start another run.'
    if run_status.is_stuck:
        return f"Run {run}: {outcome.error}\nTell the user. Once the project is mended, {later}"
    others = [f"{e.step} waits for {e}." for e in outcome.waits if e.kind in ("timer", "signal")]
    if outcome.status == "waiting" and outcome.questions:
        return "\n".join([_question(run_status), *_approvals(outcome), *others])
    if outcome.status == "waiting" and not outcome.approvals:
        waiting = f"Run {run} is waiting, and has no result yet. Nobody has to approve anything."
        return "\n".join([waiting, *others, f"It goes on when its wait ends. Then {later}"])
    if outcome.status == "waiting":
        waiting = f"Run {run} is waiting for a person, and has no result yet."
        return "\n".join([waiting, *_approvals(outcome), *others, f"Afterwards, {later}"])
    if outcome.status == "running":
        return f"Run {run} has not finished. For its outcome, {later}"
    if outcome.status == "interrupted":
        return f"Run {run} was interrupted. Once it has been resumed, {later}"
    ended = "failed" if outcome.status == "failed" else f"was {outcome.status}"
    undo = f'\nTo see which of its effects are undone, call {GET_RUN} with "{outcome.undo}".'
    return f"Run {run} {ended}: {outcome.error}" + undo * bool(outcome.undo)


def _question(run_status: RunStatus) -> str:
    run = run_status.outcome.run
    wait = next(each for each in run_status.outcome.waits if each.question)
    schema = wait.question and wait.question.schema
    return (
        f"Run {run} has a question for the user, and no result yet:\n{wait.question}\n"
        + f"The answer must fit this JSON Schema: {as_text(schema)}\n" * bool(schema)
        + f'Call {ANSWER} with the run "{run}", the question "{wait.id}" and the user\'s answer.'
    )


def _approvals(outcome: Outcome) -> list[str]:
    lines = []
    for each in outcome.approvals:
        data = "" if each.data in (None, {}) else f" {as_text(each.data)}"
        lines.append(f"Approval {each.id}: {each.agent} asks: {each.question}{data}")
    how = (
        "You cannot answer an approval. Tell the user, who can answer on the page of `covey serve`"
        ", or with `covey approve ID` or `covey reject ID` in the project's folder."
    )
    return [*lines, how] if lines else []


def _arguments(schema: Json) -> Json:
    properties = {
        "prompt": {"type": "string", "description": "What to do, in words."},
        "input": {"type": "object", "description": "Any data for the task."},
        "session": {"type": "string", "description": "Calls that share one are a conversation."},
    }
    whole: Json = {"type": "object", "properties": properties, "additionalProperties": False}
    if schema is None:
        return whole
    inner = properties["input"] = dict(_rebase_refs(schema))
    if "$id" not in inner:  # Many hosts look for definitions only at the top.
        whole |= {key: inner.pop(key) for key in ("$schema", *_DEFINITIONS) if key in inner}
    return whole | ({"required": ["input"]} if mismatch(None, schema) else {})


def _rebase_refs(schema: Json) -> Json:
    """Rewrite each `$ref` for a schema nested under `input`, with definitions at the top level."""
    if isinstance(schema, list):
        return [*map(_rebase_refs, schema)]
    if not isinstance(schema, dict) or "$id" in schema:  # References are relative to `$id`.
        return schema
    moved = dict(schema)
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str):
            start, *path = value.split("/")
            if start == "#" and not (path and path[0] in _DEFINITIONS):
                moved[key] = "/".join(["#/properties/input", *path])
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            moved[key] = {name: _rebase_refs(each) for name, each in value.items()}
        elif key not in _VALUES:
            moved[key] = _rebase_refs(value)
    return moved
