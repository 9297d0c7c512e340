"""A run's audit trail: what went in, what came out, what was decided and who agreed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.reports.entries import OUTPUTS, PROMPTS, AuditEntry, Category, entries_of
from covey.types import events as ev
from covey.types.outcome import iso
from covey.types.schema import Options
from covey.types.values import Json, as_text, decode, map_text

LogLevel: TypeAlias = Literal["minimal", "standard", "detailed"]

MAX_TEXT_LENGTH = 500
MAX_VALUE_LENGTH = 4000


class AuditSettings(Options):
    log_level: LogLevel = "standard"
    include: list[Category] | None = None
    exclude: list[Category] = []  # noqa: RUF012

    def shows(self, category: Category) -> bool:
        if category in self.exclude:
            return False
        if self.include is None:
            return category != PROMPTS or self.log_level == "detailed"
        return category in self.include or category == "approvals"


@dataclass(frozen=True, slots=True)
class Line:
    """An audit entry, with only the content that the settings allow."""

    entry: AuditEntry
    content: dict[str, Json] = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)
    """The names of content that could quote what the settings leave out."""

    def to_json(self) -> Json:
        entry = self.entry
        data = {
            "seq": entry.seq,
            "at": iso(entry.at),
            "step": entry.step.key or None,
            "agent": entry.agent,
            "category": entry.category or "run",
            "event": entry.event,
        }
        withheld = {"withheld": self.withheld} if self.withheld else {}
        return data | entry.facts | self.content | withheld


def trail(events: Sequence[ev.Event], log_level: LogLevel | None = None) -> list[Line]:
    """`log_level` overrides every workflow's own level. Nothing overrides an `exclude`."""
    state = RunState(events)
    settings = _settings_by_step(state, log_level)
    # What one workflow excludes can be passed to any step of the run, inside it or not.
    excluded = {category for each in settings.values() for category in each.exclude}
    hiding_output = (step for step, own in settings.items() if OUTPUTS in own.exclude)
    above_hidden_output = {above for step in hiding_output for above in step.lineage()}
    lines = []
    for entry in entries_of(events, state):
        own = settings[entry.step]
        if entry.category is None or own.shows(entry.category):
            passes_on = entry.category == OUTPUTS and entry.step in above_hidden_output
            lines.append(_line(entry, own, excluded, withhold_all=passes_on))
    return lines


def _settings_by_step(state: RunState, level: LogLevel | None) -> dict[StepState, AuditSettings]:
    forced = {"log_level": level} if level else {}
    settings = {state.top: AuditSettings(log_level=level or "standard")}
    for step in state.all_steps():
        assert step.parent is not None
        outer = settings[step] = settings[step.parent]
        if (block := _block_of(step)) is not None:
            exclude = [*outer.exclude, *block.get("exclude", ())]
            settings[step] = AuditSettings.of(block | forced | {"exclude": exclude}, "audit")
    if state.root:
        settings[state.top] = settings[state.root]
    return settings


def _block_of(step: StepState) -> Json:
    if step.notes and "audit" in step.notes:
        return step.notes["audit"]
    # A workflow that a hook refused has noted nothing, but its input is recorded.
    if step.definition and not step.children:
        return decode(step.definition).get("audit")
    return None


def _line(
    entry: AuditEntry,
    settings: AuditSettings,
    excluded: Collection[Category],
    *,
    withhold_all: bool,
) -> Line:
    line = Line(entry)
    if settings.log_level == "minimal":
        return line
    left_out = [each for each in get_args(Category) if not settings.shows(each)]
    for name, content in entry.content.items():
        quotes = any(each in excluded for each in (*content.may_quote, content.copy_of))
        if withhold_all or quotes or content.copy_of in left_out:
            line.withheld.append(name)
        elif settings.log_level == "detailed":
            line.content[name] = content.value
        else:
            line.content[name] = _shortened(content.value)
    return line


def _shortened(value: Json) -> Json:
    """A value keeps its shape, unless it is long even with each of its texts cut."""
    short = map_text(value, lambda text: _cut(text, MAX_TEXT_LENGTH))
    fits = len(as_text(short)) <= MAX_VALUE_LENGTH
    return short if fits else _cut(as_text(value), MAX_VALUE_LENGTH)


def _cut(text: str, length: int) -> str:
    over = len(text) - length
    return text if over <= 0 else f"{text[:length]}[cut: {over:,} more characters]"
