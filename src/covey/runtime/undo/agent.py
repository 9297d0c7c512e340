"""The agent of an undo run. Each undo is one of its steps, so each runs once."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from covey.agents.model import ModelAgent
from covey.execution.context import Context, call_from_code, frame_of
from covey.execution.run_state import RunState
from covey.execution.threads import invoke
from covey.execution.tool import Arguments, FunctionStep, Tool
from covey.execution.undo import UNDO_SUFFIX, UndoFunction, function_at, parameters_of, reference_to
from covey.journal.listing import Selection
from covey.runtime.inbox import cancel_run
from covey.runtime.manager import RunManager
from covey.runtime.replay import undo_functions
from covey.runtime.runner import finish_undo
from covey.runtime.undo.asking import ask_person, attempt_names
from covey.runtime.undo.files import restore_files
from covey.runtime.undo.plan import (
    SETTLED,
    UNDO_AGENT,
    PlannedUndo,
    UndoStatus,
    effects_of,
    full_key_of,
    is_skipped_restore,
    plan_of,
)
from covey.tools.function import signature_of
from covey.types.errors import ConfigError, CoveyError, NothingDone, StepError
from covey.types.outcome import UNFINISHED
from covey.types.taint import StoredTaint, Taint
from covey.types.task import Task
from covey.types.typed import validated
from covey.types.values import Json, clip, plain


class Undo:
    def __init__(self, manager: Callable[[], RunManager]) -> None:
        self._manager = manager

    async def run(self, task: Task, ctx: Context) -> Json:
        manager, original = self._manager(), task.input["run"]
        steps = task.input.get("steps")
        if not (ctx.run.startswith(f"{original}:") and ctx.run.endswith(UNDO_SUFFIX)):
            raise ConfigError("undo a run with: covey undo RUN")

        async def plan() -> Json:
            store = manager.services.store
            if steps is not None:
                wanted = {*steps} - await _in_whole_undo(manager, original, ctx.deps)
                return plain([e for e in await effects_of(store, original) if e.full_key in wanted])
            for child in await store.runs(Selection(statuses=UNFINISHED, parent=original)):
                await cancel_run(manager, child.run, "its run is being undone")
            effects = await plan_of(store, original)
            if not task.input.get("files"):  # A cancellation or a failure has begun this undo.
                effects = [
                    replace(e, status="no_undo", how={}) if e.is_file_change else e for e in effects
                ]
            return plain(effects)

        effects = [PlannedUndo(**each) for each in await ctx.step("plan", plan, read_only=True)]
        functions = _UndoFunctionFinder(manager, ctx.deps)
        frame_of(ctx).partial = done = list[Json]()
        for number, effect in enumerate((e for e in effects if not e.is_file_change), 1):
            status = await _undo_effect(ctx, f"{number}-{effect.name}", effect, functions)
            settled = replace(effect, status=status).to_json()
            done.append(frame_of(ctx).note(f"{SETTLED}{number}", settled))
        # Last, since another undo may need the files as its effect left them.
        file_changes = [each for each in effects if each.is_file_change]
        for effect in await restore_files(ctx, manager.services.files, file_changes):
            done.append(frame_of(ctx).note(f"{SETTLED}{len(done) + 1}", effect.to_json()))
        return done


async def _in_whole_undo(manager: RunManager, run: str, deps: Any) -> set[str]:
    """The effects that the undo of the whole run has planned, if it began before a partial undo."""
    store, undo = manager.services.store, run + UNDO_SUFFIX
    if not await store.ends(undo):
        return set()
    await finish_undo(manager.runner_for, undo, deps)
    state = RunState(await store.verified_events(undo))
    plan = state.steps.get(f"{UNDO_AGENT}/plan")
    if plan is None or plan.status != "completed":
        raise CoveyError(f"run {run} is being undone already. Go on with: covey undo {run}")
    done = (state.outcome and state.outcome.result) or ()
    left = {full_key_of(each) for each in done if is_skipped_restore(each)}
    return {PlannedUndo(**each).full_key for each in plan.value if each["how"]} - left


async def _undo_effect(
    ctx: Context, name: str, effect: PlannedUndo, functions: "_UndoFunctionFinder"
) -> UndoStatus:
    if effect.status == "no_undo":
        return "no_undo"
    if effect.status == "in_doubt":
        question = (
            f"{effect.name} did not finish in step {effect.step}, and may or may not have taken "
            f"effect. Undo it with {effect.undo}? If it did, approve with its result as data. "
            "If it did not, reject."
        )
        answer = await ask_person(ctx, f"{name}.doubt", question, effect.input)
        if not answer.approved:
            return "skipped"
        effect = replace(effect, result=answer.data)
    for step in attempt_names(name):
        try:
            await _call_undo(ctx, step, effect, functions)
            break
        except (StepError, ConfigError) as error:  # The latter if the undo's agent has gone.
            problem = clip(str(error), 500)
        question = (
            f"{effect.undo} failed to undo step {effect.step}: {problem}. Try again (approve), or "
            "leave that effect as it is (reject)?"
        )
        answer = await ask_person(ctx, f"{step}.failed", question, effect.result)
        if not answer.approved:
            return "skipped"
        effect = effect if answer.data is None else replace(effect, result=answer.data)
    return "undone"


async def _call_undo(
    ctx: Context, step: str, effect: PlannedUndo, functions: "_UndoFunctionFinder"
) -> None:
    if agent := effect.how.get("agent"):
        prompt = f"Undo the work of {effect.name}. The input is its result."
        if effect.taint and step not in frame_of(ctx).state.children:
            taint = TypeAdapter(Taint).validate_python(effect.taint)
            frame_of(ctx).read_stored([StoredTaint(taint, effect.full_key)])
        context = {"input": effect.input.get("input")}
        await ctx.call(agent, prompt, input=effect.result, context=context, name=step)
        return

    async def undo(_: Arguments, own: Context) -> object:
        function = await functions.find(effect)
        returned = await invoke(
            _bind_arguments(function, effect, own), name=own.key, gives_result=True
        )
        with suppress(TypeError):  # Nothing reads the result, so it need not be JSON.
            return plain(returned)
        return None

    target = FunctionStep(name=str(effect.undo), invoke=undo)
    await call_from_code(ctx, target, {"step": effect.step, "result": effect.result}, step)


def _bind_arguments(function: UndoFunction, effect: PlannedUndo, ctx: Context) -> Callable[[], Any]:
    function = getattr(function, "function", function)  # Of a tool.
    hints = {}
    with suppress(ConfigError):
        hints = {k: v.annotation for k, v in signature_of(function, "undo").parameters.items()}
    results, positional, named = [effect.result], [], {}
    for each in parameters_of(function):
        if each.name == "ctx":
            value: object = ctx
        elif results:
            value = _as_declared(results.pop(), hints.get(each.name, each.empty))
        elif each.name in effect.input:
            value = _as_declared(effect.input[each.name], hints.get(each.name, each.empty))
        elif each.default is each.empty and each.kind is not each.VAR_POSITIONAL:
            value = None  # The tool's default for it has no JSON form.
        else:
            continue
        if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
            positional.append(value)
        else:
            named[each.name] = value
    return partial(function, *positional, **named)


def _as_declared(value: Json, hint: Any) -> object:
    """The journal has JSON, and the function may be annotated with a model."""
    if hint is not inspect.Parameter.empty:
        with suppress(ValueError, PydanticUserError):
            return validated(TypeAdapter(hint), value)
    return plain(value)


class _UndoFunctionFinder:
    """Finds an undo function by its name, or its tool's name, or else by replaying its run."""

    def __init__(self, manager: RunManager, deps: Any) -> None:
        self._manager, self._deps = manager, deps
        self._replayed: dict[str, dict[str, UndoFunction]] = {}

    async def find(self, effect: PlannedUndo) -> UndoFunction:
        reference = effect.how["function"]
        if found := function_at(reference) or self._of_tool(effect.name, reference):
            return found
        if effect.run not in self._replayed:
            with suppress(CoveyError):
                self._replayed[effect.run] = await undo_functions(
                    self._manager, effect.run, self._deps
                )
        if found := self._replayed.get(effect.run, {}).get(effect.step):
            return found
        raise NothingDone(
            f"this process has no function {reference.removeprefix(':')}. Restore the function "
            "and the code that names it, or answer from a process that has them",
            kind="config",
        )

    def _of_tool(self, name: str, reference: str) -> UndoFunction | None:
        registry = self._manager.services.registry
        agents = (each for each in registry.agents.values() if isinstance(each, ModelAgent))
        tools = [*registry.own_tools.values(), *(t for a in agents for t in a.toolset.wanted)]
        undos = [t.undo for t in tools if isinstance(t, Tool) and t.name == name and t.undo]
        found = {each for each in undos if reference_to(each) == reference}
        return found.pop() if len(found) == 1 else None
