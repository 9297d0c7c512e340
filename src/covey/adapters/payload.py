"""A task as JSON for a service or a program, and the way back out of its answer."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from covey.adapters.job import Job
from covey.core.errors import CoveyError, unknown
from covey.core.messages import File
from covey.core.schema import Place
from covey.core.threads import invoke
from covey.core.values import Json, as_text
from covey.core.variables import VARIABLE

FIELDS = ("prompt", "input", "context", "history", "files", "text")
_PLACEHOLDER = re.compile(r"\{(?P<path>(?P<field>\w+)(?:\.[^.{}\s]+)*)\}")
# Both in one pass, so that a `${KEY}` in a task is never taken for a variable.
_EITHER = re.compile(f"{VARIABLE.pattern}|{_PLACEHOLDER.pattern}")


def payload(job: Job) -> dict[str, Json]:
    task = job.task
    return {
        "prompt": task.prompt,
        "input": task.input,
        "context": dict(task.context),
        "history": job.history,
        "files": [_attachment(file) for file in task.files],
    }


def _attachment(file: File) -> dict[str, str]:
    """Not `File.to_json`, which is the journal's form, and can leave an encoding implied."""
    data = {"name": file.name, "media_type": file.media_type, "base64": file.base64}
    return data | {"encoding": file.encoding} if file.encoding else data


async def shaped(template: Json, job: Job, env: Mapping[str, str] | None) -> Json:
    """What a function makes of the task, or a template filled in from it and from `env`."""
    if callable(template):
        return await invoke(partial(template, job.task), name=job.ctx.key)
    fields = payload(job)

    def value(path: str) -> Json:
        try:
            return job.transcript if path == "text" else found_at(path, fields)
        except LookupError:
            problem = f'"{job.ctx.agent}" needs {{{path}}}, which its task does not have'
            raise CoveyError(problem, kind="input") from None

    def piece(found: re.Match[str]) -> str:
        if found["name"] and env is not None:
            return env.get(found["name"]) or found["default"] or ""
        return as_text(value(found["path"])) if found["field"] in FIELDS else found[0]

    def fill(part: Json) -> Json:
        if isinstance(part, dict):
            return {key: fill(item) for key, item in part.items()}
        if isinstance(part, list):
            return [fill(item) for item in part]
        if not isinstance(part, str):
            return part
        whole = _PLACEHOLDER.fullmatch(part)
        return value(whole["path"]) if whole else _EITHER.sub(piece, part)

    return fill(template)


def template_mistakes(template: Json, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(template, str):
        if (whole := _PLACEHOLDER.fullmatch(template)) and whole["field"] not in FIELDS:
            yield place, unknown("part of a task", whole["field"], FIELDS)
    elif isinstance(template, dict):
        key = str(next(iter(template), ""))
        # This is what YAML makes of a placeholder without quotes.
        if template == {key: None} and key.partition(".")[0] in FIELDS:
            yield place, f'put the placeholder in quotes: "{{{key}}}"'
        for key, item in template.items():
            yield from template_mistakes(item, (*place, key))
    elif isinstance(template, list):
        for index, item in enumerate(template):
            yield from template_mistakes(item, (*place, index))


def found_at(path: str, value: Json) -> Json:
    """Follow keys and indexes, as in `choices.0.text`. `.` is the whole. Raises `LookupError`."""
    for part in filter(None, path.split(".")):
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]+", part):
            value = value[int(part)]
        elif isinstance(value, dict):
            value = value[part]
        else:
            raise KeyError(part)
    return value
