"""An evaluation: several variants on the same cases."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import cast

from covey.execution.context import Context, frame_of
from covey.runtime.batch.child_runs import ChildRuns
from covey.runtime.commands import Start
from covey.runtime.evaluation.cases import Case, digest_of
from covey.runtime.evaluation.plan import EvaluationPlan
from covey.runtime.evaluation.report import TrialResult, compare
from covey.runtime.evaluation.scoring import NoVerdict, Scorer
from covey.runtime.evaluation.trials import TrialRunner
from covey.runtime.manager import RunManager
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.task import Task
from covey.types.values import Json


class Evaluation:
    """Runs an evaluation. Its task is an `EvaluationPlan`."""

    def __init__(self, manager: Callable[[], RunManager]) -> None:
        self._manager = manager

    async def run(self, task: Task, ctx: Context) -> Json:
        frame, manager = frame_of(ctx), self._manager()
        run = frame.run
        if not run.state.terms.is_batch_or_evaluation:
            raise ConfigError("start an evaluation with: covey eval NAME... --cases FILE")
        plan = EvaluationPlan(**task.input)
        cases, scorers = _cases_and_scorers(manager, plan, run.id, run.state.terms)
        # A journal of format 2 has no `repeat`, and a digest of fewer keys.
        if "repeat" in task.input and digest_of(cases) != plan.cases:
            raise ConfigError(
                f"the cases have changed since the evaluation {run.id} began. "
                "Restore them, or start another evaluation."
            )
        repeats = range(1, plan.repeat + 1)
        results: dict[tuple[int, str, str], TrialResult] = {}
        problems: list[NoVerdict] = []
        total = len(cases) * len(plan.variants) * plan.repeat

        async def work(item: tuple[int, Case, str]) -> None:
            repeat, case, variant = item
            runner = TrialRunner(manager, run, children, plan, scorers, case, variant, repeat)
            try:
                results[repeat, case.id, variant] = await runner.result()
            except NoVerdict as problem:
                problems.append(problem)
            run.writer.announce(ev.Progress(run=run.id, done=len(results), total=total))

        async with ChildRuns(manager, frame) as children:
            # Interleave the variants, so that changes in the provider's load affect all equally.
            await children.each(product(repeats, cases, plan.variants), work)
        children.raise_if_out_of_budget(None)
        if problems:
            raise problems[-1]
        trials = {
            variant: {case.id: [results[n, case.id, variant] for n in repeats] for case in cases}
            for variant in plan.variants
        }
        return compare({case.id: case.task_digest for case in cases}, trials)


def _cases_and_scorers(
    manager: RunManager, plan: EvaluationPlan, run: str, terms: ev.Terms
) -> tuple[list[Case], Sequence[Scorer]]:
    if isinstance(command := manager.live[run].command, Start) and command.rows is not None:
        return cast("list[Case]", command.rows), command.scorers
    if plan.scorers or "file" not in terms.options:
        raise ConfigError(
            f"the evaluation {run} got its cases or scorers from Python. "
            "To go on, call runtime.evaluate again with its id."
        )
    cases = plan.read(manager.services, terms.options)
    plan.check(manager.services, cases, terms)
    return cases, ()
