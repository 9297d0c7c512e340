"""Builds a task's JSON for a service or a program, and picks the result out of the response."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

from covey.adapters.job import Job
from covey.adapters.task_parts import InputRefused
from covey.execution.threads import invoke
from covey.types.errors import unknown
from covey.types.messages import File
from covey.types.schema import Place
from covey.types.task import Task
from covey.types.values import Json, as_text
from covey.types.variables import VARIABLE, expanded

FIELDS = ("prompt", "input", "context", "history", "files", "text")
_PLACEHOLDER = re.compile(r"\{(?P<path>(?P<field>\w+)(?:\.[^.{}\s]+)*)\}")
# Both in one pass, so that a `${KEY}` in a task is never taken for a variable.
_VARIABLE_OR_PLACEHOLDER = re.compile(f"{VARIABLE.pattern}|{_PLACEHOLDER.pattern}")
_ADVICE = 'Pass only what its template names, or add a placeholder such as "{text}" or "{files}".'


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


async def render_template(template: Json, job: Job, env: Mapping[str, str] | None) -> Json:
    """Fill in a template from the task and `env`, or call `template` if it is a function.

    A template that has no placeholder for a part of the task fails the call.
    """
    if callable(template):
        return await invoke(partial(template, job.task), name=job.ctx.key)
    fields, used = payload(job), set[str]()

    def value(path: str) -> Json:
        used.add(path)
        try:
            return job.transcript if path == "text" else value_at(path, fields)
        except LookupError:
            problem = f'"{job.ctx.agent}" needs {{{path}}}, which its task does not have'
            raise InputRefused(problem) from None

    def substitute(found: re.Match[str]) -> str:
        if found["name"] and env is not None:
            return expanded(found[0], env)
        return as_text(value(found["path"])) if found["field"] in FIELDS else found[0]

    def fill(part: Json) -> Json:
        if isinstance(part, dict):
            return {key: fill(item) for key, item in part.items()}
        if isinstance(part, list):
            return [fill(item) for item in part]
        if not isinstance(part, str):
            return part
        whole = _PLACEHOLDER.fullmatch(part)
        return value(whole["path"]) if whole else _VARIABLE_OR_PLACEHOLDER.sub(substitute, part)

    result = fill(template)
    job.refuse_dropped(_unused(job, used), _ADVICE)
    return result


def _unused(job: Job, paths: Collection[str]) -> Task:
    """The parts of the task that none of these placeholders takes, in whole or in part."""
    task = job.task
    used = {".".join(path.split(".")[:2]) for path in paths}
    files = tuple(
        file
        for index, file in enumerate(task.files)
        if used.isdisjoint(["files", f"files.{index}", f"files.{index - len(task.files)}"])
    )
    if "text" in used:
        return Task(files=tuple(file for file in files if file.is_media))
    rest = replace(task, prompt="" if "prompt" in used else task.prompt, files=files)
    if isinstance(task.input, dict) and "input" not in used:
        unused = {key: value for key, value in task.input.items() if f"input.{key}" not in used}
        return replace(rest, input=unused)
    return replace(rest, input=None) if any(p.split(".")[0] == "input" for p in used) else rest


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


def value_at(path: str, value: Json) -> Json:
    """Follow keys and indexes, as in `choices.0.text`. `.` is the whole. Raises `LookupError`."""
    for part in filter(None, path.split(".")):
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]+", part):
            value = value[int(part)]
        elif isinstance(value, dict):
            value = value[part]
        else:
            raise KeyError(part)
    return value
