"""Binds a task to the named inputs of a template, a signature, a state or a pipeline."""

from collections.abc import Collection
from dataclasses import replace

from covey.adapters.job import Job
from covey.adapters.task_parts import InputRefused
from covey.agents.first_message import whole_text
from covey.types.messages import File
from covey.types.task import Task
from covey.types.values import Json


def bind_inputs(
    job: Job,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    media_sent: Collection[File] = (),
    message_sent: bool = False,
) -> dict[str, Json]:
    """Bind the task to named inputs. One required input may lack a value, and gets the rest.

    The call fails if no input takes some part of the task, unless the caller sends that part
    itself: a file in `media_sent`, or the whole task as a message if `message_sent` is true.
    """
    values = job.values
    bound = {name: values[name] for name in (*required, *optional) if name in values}
    missing = [name for name in required if name not in bound]
    if len(missing) > 1:
        raise InputRefused(
            f'"{job.ctx.agent}" has no value for its inputs {", ".join(missing)}. The prompt can '
            "fill one. Give the others as keys of the input, or as results of steps of that name."
        )
    rest = unused_parts(job, bound)
    prompt_input = None if message_sent else _prompt_input(job, bound)
    if name := missing[0] if missing else prompt_input:
        bound[name] = whole_text(replace(rest, prompt=job.task.prompt))
        rest = Task(files=tuple(job.media))
    if not message_sent:
        files = tuple(file for file in rest.files if file not in media_sent)
        job.refuse_dropped(replace(rest, files=files), _advice([*required, *optional]))
    return bound


def require_all_bound(job: Job, names: Collection[str]) -> None:
    """Fail the call unless the inputs `names`, filled from `job.values`, cover the whole task."""
    job.refuse_dropped(unused_parts(job, names), _advice(names))


def require_no_media(job: Job, advice: str = "Attach only text.") -> None:
    """Fail the call if it has images or PDFs. For text-only agents of a multimodal framework."""
    job.refuse_dropped(Task(files=tuple(job.media)), advice)


def unused_parts(job: Job, names: Collection[str]) -> Task:
    """The parts of the task that no input with one of these names takes."""
    task, keys = job.task, _input_keys(job)
    taken = set(names) - keys.keys()  # A key of the input hides whatever else has its name.
    unused = {key: value for key, value in keys.items() if key not in names}
    return replace(
        task,
        prompt="" if _prompt_input(job, names) else task.prompt,
        input=None if "input" in taken else (unused or None) if keys else task.input,
        context={name: value for name, value in task.context.items() if name not in taken},
    )


def _prompt_input(job: Job, names: Collection[str]) -> str | None:
    """The name in `names` whose value in `job.values` is the prompt, if there is one."""
    if "prompt" in names and "prompt" not in _input_keys(job):
        return "prompt"
    return "input" if "input" in names and job.task.input is None else None


def _input_keys(job: Job) -> dict[str, Json]:
    return job.task.input if isinstance(job.task.input, dict) else {}


def _advice(names: Collection[str]) -> str:
    has = f"Its inputs are: {', '.join(dict.fromkeys(names))}." if names else "It has no inputs."
    return f'{has} Pass only what it takes, or give it a text input called "prompt" for the rest.'
