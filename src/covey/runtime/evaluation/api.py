"""What `Runtime.evaluate` returns."""

import os
from dataclasses import dataclass, field

from covey.runtime.evaluation import summaries
from covey.runtime.evaluation.gate import Baseline, gate
from covey.types.errors import ConfigError, unknown
from covey.types.usage import Usage
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class Report:
    """A completed evaluation. `result` is what `covey eval --json` has under that key."""

    run: str
    usage: Usage
    result: Json = field(repr=False)

    def pass_rate(self, variant: str | None = None) -> float:
        """The share of trials that passed. With one variant, its name may be left out."""
        rates = {each["name"]: each["passed"] / each["trials"] for each in self.result["variants"]}
        name = next(iter(rates)) if variant is None and len(rates) == 1 else str(variant)
        if name not in rates:
            raise ConfigError(unknown("variant", name, rates))
        return float(rates[name])

    def check(
        self,
        *,
        fail_under: float | None = None,
        baseline: "Report | str | os.PathLike[str] | None" = None,
    ) -> None:
        """Raise `AssertionError` if the gate is not passed. By default, every trial must pass."""
        __tracebackhide__ = True
        earlier: Baseline | None
        if isinstance(baseline, Report):
            earlier = Baseline.model_validate(baseline.result)
        else:
            earlier = None if baseline is None else Baseline.read(baseline)
        if fail_under is None and earlier is None:
            fail_under = 1
        verdict = gate(self.result, fail_under, earlier)
        if not verdict["passed"]:
            failed = [*summaries.failed_trials(self.result)][: summaries.MAX_CASES_SHOWN]
            lines = [*verdict["problems"], *summaries.remarks(self.result | {"gate": verdict})]
            lines += (f"  {case}, {name}: {e['why']} (run {e['run']})" for case, name, e in failed)
            raise AssertionError("\n".join(lines))

    def markdown(self) -> str:
        """A summary in Markdown."""
        return summaries.markdown(self.result)

    def junit(self) -> str:
        """The results as JUnit XML."""
        return summaries.junit(self.result)
