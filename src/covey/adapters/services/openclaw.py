"""OpenClaw's skills as agents, and covey's agents as skills."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from covey.adapters.base import Adapter
from covey.adapters.job import Job
from covey.adapters.protocols.payload import payload
from covey.adapters.task_parts import ALL_FILES
from covey.execution.threads import invoke
from covey.types.errors import ConfigError, CoveyError, Failure
from covey.types.messages import File
from covey.types.values import Json, as_text, plain


class OpenClawAdapter(Adapter):
    """Runs a name as `call_skill(name, params)`, which may be sync or async.

    `skills` are listed, with their descriptions. Any other name needs a prefix or a route.
    """

    file_kinds = ALL_FILES

    def __init__(
        self, call_skill: Callable[[str, Json], Any], skills: Mapping[str, str] | None = None
    ) -> None:
        if not callable(call_skill):
            raise ConfigError("OpenClawAdapter takes a function: call_skill(name, params)")
        self._call_skill = call_skill
        self._skills = dict(skills or {})

    def agents(self) -> Mapping[str, str]:
        return self._skills

    async def run(self, target: str, job: Job) -> Json:
        call = partial(self._call_skill, target, payload(job))
        answer = await invoke(call, name=job.ctx.key)
        if not (isinstance(answer, Mapping) and isinstance(answer.get("success"), bool)):
            return answer
        if answer["success"]:
            return answer.get("data", answer)
        error = plain(answer.get("error")) or "no reason given"
        why = error.get("message", error) if isinstance(error, dict) else error
        raise CoveyError(f'the skill "{target}" failed: {as_text(why)}', partial=answer.get("data"))


def as_skill(runtime: Any, **options: Any) -> Callable[[str, Json], Awaitable[Json]]:
    """A `call_skill(name, params)` that runs a runtime's agents, each call with these `options`.

    The caller of `call_skill` chooses the task, and nothing else about the run.
    """

    async def call_skill(name: str, params: Json) -> Json:
        try:
            outcome = await runtime.run(name, **options, **_task_of(params))
        except ConfigError as error:
            return {"success": False, "data": None, "error": plain(Failure.of(error))}
        answer = runtime._config.secrets.mask(outcome.to_json())  # The caller is a model.
        if outcome.status == "waiting":
            ids = ", ".join(each.id for each in outcome.approvals)
            reasons = [f"a person has to answer approval {ids}"] * bool(ids)
            others = (e for e in outcome.waits if e.kind in ("timer", "signal"))
            reasons += (f"the run waits for {each}" for each in others)
            if outcome.questions:
                how = f"Answer with `covey answer {outcome.run} TEXT`"
                if options.get("session"):
                    how = "The next call's prompt answers it"
                asked = runtime._config.secrets.mask(str(outcome.questions[0]))
                reasons.append(f"the run asks the user: {asked}\n{how}.")
            answer["error"] = plain(Failure("waiting", "; ".join(reasons) or "the run is waiting"))
        return {"success": outcome.status == "completed", "data": answer.pop("result"), **answer}

    return call_skill


def _task_of(params: Json) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise ConfigError('params should be a mapping, such as {"prompt": "..."}')
    try:
        # Accept only content: a path would let the caller read any file.
        files = [
            File.from_json({"encoding": "utf-8", **each}) for each in params.get("files") or ()
        ]
    except (KeyError, TypeError, ValueError):
        raise ConfigError("each of files should have name, media_type and base64") from None
    return {"prompt": params.get("prompt", ""), "input": params.get("input"), "files": files}
