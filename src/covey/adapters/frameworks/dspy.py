"""DSPy's modules."""

import asyncio
import inspect
from typing import Any, Self

import dspy
from dspy.utils.callback import BaseCallback
from dspy.utils.usage_tracker import UsageTracker

from covey.adapters.base import BuiltIn
from covey.adapters.inputs import bind_inputs
from covey.adapters.job import Job
from covey.adapters.tool_calls import has_hosted_tools
from covey.adapters.usage_counter import report_usage
from covey.types.messages import data_url


class DSPyAdapter(BuiltIn):
    file_kinds = ("text", "image")

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        inputs, meter = _inputs(target, job), _Meter(job)
        callbacks = [*dspy.settings.callbacks, _ToolWatcher(job)]
        # Any other module's `forward` can do anything.
        job.may_have_effects = type(target) not in (dspy.Predict, dspy.ChainOfThought, dspy.ReAct)
        try:
            # The history would keep every caller's prompts on the shared module.
            with dspy.context(usage_tracker=meter, disable_history=True, callbacks=callbacks):
                if _is_async(type(target)):
                    result = await target.acall(**inputs)
                else:
                    result = await job.in_thread(target, **inputs)
        finally:
            meter.report_nested()
        if not isinstance(result, dspy.Prediction):
            return result
        fields = {name: _unwrapped(value) for name, value in result.items()}
        # ChainOfThought and ReAct add their reasoning to the outputs that were asked for.
        if type(target).__module__.startswith("dspy."):
            declared = getattr(getattr(target, "signature", None), "output_fields", None)
            wanted = declared or fields.keys() - {"reasoning"}
            fields = {name: value for name, value in fields.items() if name in wanted}
        return next(iter(fields.values())) if len(fields) == 1 else fields


def _is_async(kind: type) -> bool:
    """A subclass that overrides only `forward` would be bypassed by its parent's `aforward`."""
    nearest = next((each for each in kind.__mro__ if {"forward", "aforward"} & {*vars(each)}), kind)
    return "aforward" in vars(nearest)


def _fields(module: Any) -> dict[str, tuple[Any, bool]]:
    """Each input's type, and whether it is required."""
    kind = type(module)
    method = getattr(kind, "aforward" if _is_async(kind) else "forward")
    _, *parameters = inspect.signature(method).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if named and not (kind.__module__.startswith("dspy.") and hasattr(module, "signature")):
        return {each.name: (each.annotation, each.default is each.empty) for each in named}
    holders = [each for each in (module, *module.predictors()) if hasattr(each, "signature")]
    fields = holders[0].signature.input_fields if holders else {}
    return {name: (field.annotation, field.is_required()) for name, field in fields.items()}


def _inputs(module: Any, job: Job) -> dict[str, Any]:
    fields = _fields(module)
    images, sent = job.images, 0
    special: dict[str, Any] = {}
    for name, (kind, _) in fields.items():
        if kind is dspy.Image and sent < len(images):
            special[name] = dspy.Image(data_url(images[sent]))
            sent += 1
        elif kind is dspy.History:
            special[name] = dspy.History(messages=_exchanges(module, job))
    others = [name for name in fields if name not in special]
    required = [name for name in others if fields[name][1]]
    return bind_inputs(job, required, others, media_sent=images[:sent]) | special


def _exchanges(module: Any, job: Job) -> list[dict[str, str]]:
    """DSPy wants earlier turns under the names of the signature's own fields."""
    signature = getattr(module, "signature", None) or module.predictors()[0].signature
    texts = [name for name, field in signature.input_fields.items() if field.annotation is str]
    question, answer = (texts or ["question"])[-1], [*signature.output_fields][-1]
    exchanges: list[dict[str, str]] = []
    for turn in job.history:
        if turn["role"] == "user":
            exchanges.append({question: turn["content"]})
        elif exchanges:
            exchanges[-1][answer] = turn["content"]
    return exchanges


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dspy.Example):
        return {name: _unwrapped(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_unwrapped(each) for each in value]
    return value


class _ToolWatcher(BaseCallback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if has_hosted_tools(instance) or has_hosted_tools(inputs):
            self._job.may_have_effects = True

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._job.may_have_effects = True


class _Meter(UsageTracker):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def __deepcopy__(self, _: object) -> Self:
        """`dspy.Parallel` copies the tracker for each thread."""
        return self

    def add_usage(self, lm: str, usage_entry: dict[str, Any]) -> None:
        report_usage(self._job, self._flatten_usage_entry(usage_entry), lm)
        if self._job.cancelled.is_set():  # An abandoned thread must not go on spending.
            raise asyncio.CancelledError

    def report_nested(self) -> None:
        """A module's own `track_usage` hands its entries up without calling `add_usage`."""
        for lm, entries in list(self.usage_data.items()):
            for usage in entries:
                report_usage(self._job, usage, lm)
