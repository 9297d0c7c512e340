"""`confidence_filter`: keeps the findings whose confidence reaches a threshold."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from covey.types.errors import CoveyError
from covey.types.limits import Count
from covey.types.values import Json, as_text, clip, digest
from covey.workflows.expression import Condition
from covey.workflows.fan_in import part, run_parts, without_item_source
from covey.workflows.flow import Flow
from covey.workflows.spec import Confidence, DistinctStepsSpec, Position
from covey.workflows.step import Step
from covey.workflows.workflow import Workflow

Aggregation = Literal["highest", "average", "unanimous", "majority"]


class ConfidenceSpec(DistinctStepsSpec):
    agents: list[Step] = Field(default_factory=list)
    """Steps that run together. Each returns a finding, a list of them, or `{findings: [...]}`."""
    findings: Condition | None = None
    """Instead of `agents`: a list of findings, each with its `source`."""
    threshold: Confidence = 0.7
    aggregation: Aggregation = "highest"
    key: str = "id"
    """The field that identifies a finding. Findings without it match only if they are equal."""
    rescorer: Step | None = None
    concurrency: Count = 10

    def positions(self) -> Iterator[Position]:
        yield from (Position((), step) for step in self.agents)
        yield Position((), expressions=[self.findings] if self.findings else [])
        if self.rescorer:
            yield Position((), self.rescorer, extras=["item"])

    def initial_step(self) -> None:
        return None

    def validates_results(self) -> bool:
        return False  # This pattern filters by confidence, so a low value is not a failure.

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if bool(self.agents) == bool(self.findings):
            raise ValueError("give either agents or findings")
        return self


class ConfidenceFilter(Workflow[ConfidenceSpec]):
    """Sorts agents' findings by confidence, and returns `{accepted: [...], rejected: [...]}`."""

    pattern = "confidence_filter"
    spec_type = ConfidenceSpec

    async def execute(self, flow: Flow) -> Json:
        spec, start = self.spec, flow.branch()
        findings = _merge(await self._by_source(flow), spec.key, spec.aggregation)
        if rescorer := spec.rescorer:
            uncertain = {
                f"{rescorer.name}-{number}": finding
                for number, finding in enumerate(findings, 1)
                if finding["confidence"] < spec.threshold
            }
            if spec.findings:
                rescorer = without_item_source(flow, rescorer, spec.findings)
            parts = {tag: part(rescorer, tag, item=finding) for tag, finding in uncertain.items()}
            rescored = await run_parts(start, parts, concurrency=spec.concurrency)
            for tag, result in rescored.items():
                finding = result if isinstance(result, dict) else {"confidence": result}
                score, previous = _confidence(finding, tag), uncertain[tag]["confidence"]
                uncertain[tag] |= {"confidence": score, "rescored_from": previous}
        accepted = [each for each in findings if each["confidence"] >= spec.threshold]
        rejected = [each for each in findings if each["confidence"] < spec.threshold]
        rule = f"{spec.aggregation} confidence >= {spec.threshold:g}"
        counts = {"accepted": len(accepted), "rejected": len(rejected)}
        values = {
            clip(as_text(each.get(spec.key, each)), 80): each["confidence"] for each in findings
        }
        flow.record_decision("filter", rule, counts, values)
        return {"accepted": accepted, "rejected": rejected}

    async def _by_source(self, flow: Flow) -> dict[str, list[Json]]:
        spec = self.spec
        if spec.findings is None:
            parts = {step.name: part(step) for step in spec.agents}
            results = await run_parts(flow, parts, concurrency=spec.concurrency)
            return {name: _findings(result, name) for name, result in results.items()}
        by_source: dict[str, list[Json]] = {}
        for finding in _findings(spec.findings.value(flow.namespace()), spec.findings.text):
            by_source.setdefault(as_text(finding.get("source", "")), []).append(finding)
        return by_source


def _findings(result: Json, source: str) -> list[Json]:
    if isinstance(result, dict):
        result = result.get("findings", [result])
    if not isinstance(result, list):
        raise _invalid_findings(result, source)
    for finding in result:
        _confidence(finding, source)
    return result


def _confidence(finding: Json, source: str) -> float:
    score = finding.get("confidence") if isinstance(finding, dict) else None
    if isinstance(score, int | float) and type(score) is not bool and 0 <= score <= 1:
        return score
    raise _invalid_findings(finding, source)


def _invalid_findings(value: Json, source: str) -> CoveyError:
    return CoveyError(
        f'"{source}" should give findings that each have a confidence from 0 to 1, and gave '
        + clip(as_text(value), 100),
        kind="output",
    )


def _merge(by_source: dict[str, list[Json]], key: str, aggregation: Aggregation) -> list[Json]:
    """Merge the reports of each finding, keeping the fields of the most confident report."""
    reports: dict[str, dict[str, Json]] = {}
    for source, findings in by_source.items():
        for finding in sorted(findings, key=lambda each: each["confidence"]):
            reports.setdefault(_identity(finding, key), {})[source] = finding
    order = (_identity(each, key) for findings in by_source.values() for each in findings)
    merged = []
    for identity in dict.fromkeys(order):
        by_reporter = reports[identity]
        scores = [each["confidence"] for each in by_reporter.values()]
        most_confident = max(by_reporter.values(), key=lambda each: each["confidence"])
        score = _aggregate(scores, len(by_source), aggregation)
        merged.append(most_confident | {"confidence": score, "sources": list(by_reporter)})
    return merged


def _identity(finding: Json, key: str) -> str:
    rest = {name: value for name, value in finding.items() if name not in ("confidence", "source")}
    return digest(rest if finding.get(key) in (None, "") else finding[key])


def _aggregate(scores: Sequence[float], sources: int, aggregation: Aggregation) -> float:
    if aggregation == "average":
        return round(sum(scores) / len(scores), 10)  # Unrounded, three 0.7s average below 0.7.
    # A source that did not report the finding gives it 0.
    ranked = [*sorted(scores, reverse=True), *[0] * (sources - len(scores))]
    return ranked[{"highest": 0, "majority": sources // 2, "unanimous": -1}[aggregation]]
