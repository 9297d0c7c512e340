"""What an evaluation compares, and the checks that come before it costs anything."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from covey.adapters.foreign import ForeignAgent
from covey.agents.model import ModelAgent
from covey.execution.protocols import traits_of
from covey.execution.tool import Tool
from covey.runtime.batch.child_runs import parent_command
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.checks.preflight import preflight
from covey.runtime.commands import Start
from covey.runtime.evaluation.cases import Case, checked_cases, digest_of, read_cases
from covey.runtime.evaluation.scoring import Scorer, name_of
from covey.runtime.run_options import RunOptions, resume_command
from covey.runtime.services import RuntimeServices
from covey.types import events as ev
from covey.types.errors import ConfigError, unknown
from covey.types.evaluation import EVALUATION
from covey.types.values import Json, plain
from covey.workflows.expression import Expression

MAX_REPEAT = 1000

Tools: TypeAlias = Literal["recorded", "live"]
Cases: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, object]]


@dataclass(frozen=True, slots=True)
class EvaluationPlan:
    """An evaluation's task."""

    agents: list[str]
    models: list[str]
    expect: str | None = None
    judge: str | None = None
    cases: str = ""
    """A hash of the cases, so that an evaluation's id cannot be reused with different cases."""
    repeat: int = 1
    tools: Tools | None = None
    scorers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.agents:
            raise ConfigError("say which agents to evaluate")
        if not (type(self.repeat) is int and 1 <= self.repeat <= MAX_REPEAT):
            raise ConfigError(f"repeat should be a whole number from 1 to {MAX_REPEAT:,}")
        if self.tools not in (None, *get_args(Tools)):
            raise ConfigError(unknown("value of tools", str(self.tools), get_args(Tools)))
        if len(set(self.scorers)) < len(self.scorers):
            raise ConfigError("two scorers have the same name. Define each with its own `def`.")
        try:
            if self.expect:
                Expression.parse(self.expect)
        except ValueError as error:
            raise ConfigError(f"--expect: {error}") from None

    @property
    def variants(self) -> dict[str, tuple[str, list[str]]]:
        """Each agent with each model, by the name that the report gives them."""
        if not self.models:
            return {agent: (agent, []) for agent in self.agents}
        return {f"{a} @ {m}": (a, [m]) for a in self.agents for m in self.models}

    def protects(self, case: Case) -> bool:
        """Whether the case runs no real effect."""
        return self.tools == "recorded" if self.tools else bool(case.run) or case.has("tools")

    def recorded_calls(self, case: Case) -> list[Json]:
        return [] if self.tools == "live" and case.run else case.recorded_calls

    def read(self, services: RuntimeServices, options: Mapping[str, Json]) -> list[Case]:
        schemas = (traits_of(services.agent(agent)).input_schema for agent in self.agents)
        max_bytes = services.config.settings.limits.input_bytes
        path, schema = Path(options["file"]), next(filter(None, schemas), None)
        return read_cases(path, schema=schema, max_bytes=max_bytes, format=FileFormat.of(options))

    def check(self, services: RuntimeServices, cases: Sequence[Case], terms: ev.Terms) -> None:
        for agent, model in self.variants.values():
            preflight(services, services.agent(agent), replace(terms, model=model))
            if isinstance(services.agent(agent), ForeignAgent) and any(map(self.protects, cases)):
                raise ConfigError(
                    f'"{agent}" calls its tools outside covey, so their effects cannot be kept '
                    "from running. To run them for real, use: --tools live"
                )
        if all(isinstance(services.agent(each), ModelAgent) for each in self.agents):
            _check_spelling(services, cases)  # Code may give its steps any name.
        if self.judge:
            preflight(services, services.agent(self.judge), terms)
        if self.expect or self.judge or self.scorers:
            return
        for case in cases:
            if not (case.has("status") or any(each.has_checks for each in (case, *case.turns))):
                raise ConfigError(
                    f'nothing says when the case "{case.id}" passes. '
                    "Give it `expected` or `expect`, or use --expect or --judge."
                )


def _check_spelling(services: RuntimeServices, cases: Sequence[Case]) -> None:
    """A misspelt tool would never be called, so its check would pass and its stub do nothing."""
    agents = (each for each in services.agents.values() if isinstance(each, ModelAgent))
    own = (each.name for agent in agents for each in agent.toolset.wanted if isinstance(each, Tool))
    known = {*services.registry.tools, *own}
    for case in cases:
        recorded = {each.tool for each in case.tools}
        turns = (case, *case.turns)
        checked = {e.tool for turn in turns for e in (*turn.expected_calls, *turn.unexpected_calls)}
        # A run has made the calls that its case records, so those names are spelt correctly.
        names = checked - recorded if case.run else checked | recorded
        for name in sorted(names - known):
            if "." not in name and get_close_matches(name, known, cutoff=0.8):
                raise ConfigError(f'the case "{case.id}": {unknown("tool", name, known)}')


def evaluation_command(
    services: RuntimeServices,
    plan: EvaluationPlan,
    cases: Cases,
    own_options: Mapping[str, Json],
    options: RunOptions,
    scorers: Sequence[Scorer] = (),
) -> Start:
    """Raises for any mistake in the evaluation. A resume may change `own_options`."""
    if wrong := [*filter(options.get, ("input", "files", "session", "user", "model"))]:
        raise ConfigError(f"an evaluation takes no {min(wrong)}=")
    plan = replace(plan, scorers=[*map(name_of, scorers)])
    if isinstance(cases, str | os.PathLike):
        own_options = {**own_options, "file": str(Path(cases).resolve())}
        read = plan.read(services, own_options)
    else:
        read = checked_cases(((f"case {n}", each) for n, each in enumerate(cases, 1)), Path())
    if not read:
        raise ConfigError("an evaluation needs at least one case")
    plan.check(services, read, resume_command(services, "", options, RunOptions).terms)
    task = plain(replace(plan, cases=digest_of(read)))
    command = parent_command(services, EVALUATION, "", own_options, options | {"input": task})
    return replace(command, rows=read, scorers=scorers, here=True)
