"""Everything that can happen in a run. All but the last three kinds are kept in the journal.

Class and field names are the journal's format: add fields with defaults, and never rename one.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from covey.types.effects import Effect
from covey.types.errors import Failure
from covey.types.outcome import Answer, Approval, Outcome, Wait
from covey.types.taint import CLEAN, Taint
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json

Action: TypeAlias = Literal["agent", "model", "tool", "step", "approval", "wait", "group"]
"""A group is a part of a workflow: a branch, a phase or a round. A wait is a timer, a signal
or a question for the user."""
Withheld: TypeAlias = Literal["", "reply", "result"]
"""A model's reply, or an agent's or a group's result."""
Topic: TypeAlias = Literal["", "decision", "detour"]
"""A decision's data is `{about, rule, outcome, values}`, and a detour's is a `Detour`."""


@dataclass(slots=True, kw_only=True)
class Event:
    """The base class of all events."""

    run: str = ""
    step: str = ""
    """The key of the step that this is about; empty for the run as a whole."""
    seq: int = 0
    """The position in the run's journal, from 1; 0 for an event that is not kept."""
    at: float = 0.0
    """Seconds since the epoch."""


@dataclass(frozen=True, slots=True)
class Trial:
    """One variant's attempt at one case of an evaluation. Each turn of the case is a run."""

    id: str
    user: str | None = None
    """The case's user, whom `ctx.user` gives. The run has no user, so it is nobody's."""
    labels: dict[str, str] = field(default_factory=dict)
    tools: str = "[]"
    """The recorded calls, as JSON text, so that equal ones are stored once."""
    is_protected: bool = False
    """An effect that has no recorded call gets a stub, and does not run."""
    original: str | None = None
    """The run that the calls were recorded in. Their results have already passed its hooks."""
    handoffs: dict[str, str] = field(default_factory=dict)
    """Whom each agent had handed the conversation to, before the case's first turn."""
    is_scripted: bool = False
    """Only the evaluation answers approvals, and neither `--yes` nor `on_approval` does."""


@dataclass(frozen=True, slots=True)
class Terms:
    """A run's settings. A resume keeps these unless it is given new ones."""

    budget: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, Any] = field(default_factory=dict)
    """The runtime's limits, which an agent's own replace."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Limits given for this run, which replace an agent's own."""
    model: list[str] = field(default_factory=list)
    """The models given for this run, which replace every agent's own."""
    default_model: list[str] = field(default_factory=list)
    workspace: str | None = None
    """None for the runtime's own, so that a project can be moved between resumes."""
    reject_if: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """How a batch or an evaluation is executed, as opposed to its rows and agents."""
    shared: dict[str, Any] = field(default_factory=dict)
    """The ancestors' budgets that this run draws on, by id."""
    trial: Trial | None = None
    """Forks and undo runs of a trial's run have this too, and so run no real effect either."""
    batch_resumes: int = 0
    """In a batch and its rows: how often a caller has resumed the batch, to retry failed rows."""

    @property
    def is_batch_or_evaluation(self) -> bool:
        """If so, all settings but the budget are meant for the run's child runs."""
        return bool(self.options)

    def amended(self, changes: "Terms") -> "Terms":
        return Terms(
            self.budget | changes.budget,
            self.limits | changes.limits,
            self.overrides | changes.overrides,
            changes.model or self.model,
            changes.default_model or self.default_model,
            changes.workspace or self.workspace,
            changes.reject_if or self.reject_if,
            self.options | changes.options,
            changes.shared or self.shared,
            changes.trial or self.trial,
            max(changes.batch_resumes, self.batch_resumes),
        )


@dataclass(frozen=True, slots=True)
class Origin:
    """For a child run that executes one step of its parent: what that step had inherited."""

    home: str
    """The root run, whose blackboard this run shares."""
    step: str
    session: str | None
    depth: int
    deepest: int
    restrictions: tuple[tuple[str, Literal["ask", "deny"], str], ...]
    timeout: float | None
    retry: dict[str, Any] | None
    definitions: dict[str, str] = field(default_factory=dict)
    """The agents, by name, as the workflows above recorded them."""


@dataclass(slots=True, kw_only=True)
class RunStarted(Event):
    """A run began."""

    agent: str
    task: Json
    terms: Terms
    user: str | None = None
    session: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    forked_from: str | None = None
    parent: str | None = None
    """The run that started this one, and whose budget it shares."""
    origin: Origin | None = None
    correlation_id: str | None = None
    traceparent: str | None = None
    """The run's first span, in W3C form. The spans of every resume join its trace."""
    by: str | None = None
    """Who started the run, as opposed to the `user` whom it is for."""
    has_deps: bool = False
    """The run was given `deps`, so it resumes only in a process that passes some."""
    follows: str | None = None
    """The run that was sent this run's prompt as steering, but ended before it could use that."""


@dataclass(slots=True, kw_only=True)
class RunResumed(Event):
    """A run continues, after a wait, a failure or an interruption."""

    terms: Terms
    by: str | None = None
    keep: tuple[str, ...] = ()
    """Steps that go on with what was recorded, although their input has changed."""
    keep_all: bool = False


@dataclass(slots=True, kw_only=True)
class RunEnded(Event):
    """An execution ended. Unless the status is final, a `RunResumed` may follow."""

    outcome: Outcome
    task: Json = None
    """The prompt and input as the hooks let them through, if those differ from the given ones."""
    cancelled_by_parent: bool = False
    """The run is a part of a fan-out whose step was cancelled. A retry of that step reopens it."""
    batch_resumes: int = 0
    """`Terms.batch_resumes` as of this ending."""


@dataclass(slots=True, kw_only=True)
class StepStarted(Event):
    """A step began, or began again. `input` is None if it is the same as before."""

    action: Action
    name: str
    digest: str
    kind: str = ""
    """For an agent: `model`, `function`, `workflow`, `custom`, or the name of its adapter."""
    input: Json = None
    definition: str | None = None
    """A model agent or a workflow, as JSON text, so that equal ones are stored once."""
    beside_failure: bool = False
    """The step began after a sibling failed, in a concurrent task that never saw the error."""
    receives: tuple[str, ...] | None = None
    """In a workflow: the input has only the results of these siblings, by name."""
    split_after: str | None = None
    """In a fan-out: the input has no result that came after this sibling's. "" stands for none."""
    input_taint: Taint = CLEAN
    """In a fork's copy: what the input had in the original, from steps that may not be copied."""


@dataclass(slots=True, kw_only=True)
class StepChanged(Event):
    """A hook or a person changed the input. This is what the step really ran with."""

    input: Json


@dataclass(slots=True, kw_only=True)
class ChangeFound(Event):
    """The code gives this step other input than was recorded, so the run stops."""

    diff: str
    new_key: str | None = None
    """The key that the call would have if it were taken for a new step."""


@dataclass(slots=True, kw_only=True)
class StepKept(Event):
    """From now on, this step keeps its recorded input or result, whatever the code gives it."""


@dataclass(slots=True, kw_only=True)
class StepReset(Event):
    """A person asked to redo this step. The step and its descendants start again from nothing."""


@dataclass(slots=True, kw_only=True)
class StepRetried(Event):
    """An attempt failed and another follows. Text streamed by the failed one no longer counts."""

    error: Failure
    delay: float = 0.0
    causes: tuple[str, ...] = ()
    cleanup_steps: tuple[str, ...] = ()


@dataclass(slots=True, kw_only=True)
class StepCompleted(Event):
    """A step returned its value."""

    value: Json = None
    withheld: Withheld = ""
    """An ancestor's hooks could still change or refuse the value, so streams omit its text."""
    is_choice: bool = False
    """The step has seen untrusted text, but the value is only numbers and fixed choices."""


@dataclass(slots=True, kw_only=True)
class Tainted(Event):
    """The step's result has a taint from outside the run's tree of steps.

    Without a step, the run's task or its history has the taint.
    """

    taint: Taint
    subject: str = ""
    """The address or the file that the step read, whether or not it is trusted."""
    fields: tuple[str, ...] = ()
    """Only these fields of the result are untrusted."""
    writers: tuple[str, ...] = ()
    """The steps, as `RUN/STEP`, that wrote what this step has read. Empty for a source."""
    of_task: bool = False
    """The run's task is not its user's own words."""


@dataclass(slots=True, kw_only=True)
class StepFailed(Event):
    """A step ended with an error."""

    error: Failure
    partial: Json = None
    causes: tuple[str, ...] = ()
    """The child steps whose failure this one did not handle. A resume reopens them."""
    traceback: str | None = None
    cleanup_steps: tuple[str, ...] = ()
    """The child steps that were started while handling the error, in `except` or `finally`."""
    timed_out: bool | None = None
    """For an error of kind `timeout`: whether it was the step's own, and not a child's."""


@dataclass(slots=True, kw_only=True)
class StepCancelled(Event):
    """The step's caller cancelled it: it lost a race, or an ancestor timed out."""


@dataclass(slots=True, kw_only=True)
class EffectIntended(Event):
    """An effect is about to start. Its outcome is unknown until a later event settles it."""

    on_interrupt: str = "ask"
    function: str = ""


@dataclass(slots=True, kw_only=True)
class EffectFailed(Event):
    """The effect did not happen: the tool itself reported failure, or a person says so."""


@dataclass(slots=True, kw_only=True)
class EffectReturned(Event):
    """Blocking code that could not be stopped has returned, after its step stopped waiting."""

    value: Json = None


@dataclass(slots=True, kw_only=True)
class EffectSuperseded(Event):
    """A person let this step run, although it may repeat the effect of the step `earlier`."""

    earlier: str
    same_call: bool = True
    """False if this call differs from the earlier one, so that a duplicate still needs approval."""


@dataclass(slots=True, kw_only=True)
class EffectPostponed(Event):
    """The run was suspended while the tool waited for a person or a login. It will start again."""


@dataclass(slots=True, kw_only=True)
class Reserved(Event):
    """The most that a model attempt should cost. It stays charged if no `Spent` follows."""

    usage: Usage


@dataclass(slots=True, kw_only=True)
class Spent(Event):
    """What one model attempt used, whether or not it succeeded."""

    model: str
    usage: Usage
    max_output: int | None = None
    """Set if a budget lowered the output cap."""
    response_model: str = ""


@dataclass(slots=True, kw_only=True)
class Adopted(Event):
    """A child run does the step's work, and has used this much as of its event `child_seq`."""

    child: str
    child_seq: int = 0
    usage: Usage = NOTHING
    effects: tuple[Effect, ...] = ()
    """What that run has done, which a fallback must not repeat."""


@dataclass(slots=True, kw_only=True)
class ApprovalAsked(Event):
    """A step began to wait for approval."""

    approval: Approval


@dataclass(slots=True, kw_only=True)
class ApprovalAnswered(Event):
    """A request for approval got its answer."""

    id: str
    answer: Answer


@dataclass(slots=True, kw_only=True)
class ApprovalWithdrawn(Event):
    """A request for approval no longer needs an answer."""

    id: str


@dataclass(slots=True, kw_only=True)
class WaitStarted(Event):
    """A step began to wait for a timer, a signal or the user's answer."""

    wait: Wait
    schema: Json = None
    """The JSON Schema that a signal's data must match."""
    root_run: str | None = None
    """The run to which the signal is sent, if this run is a part of that run's fan-out."""


@dataclass(slots=True, kw_only=True)
class WaitEnded(Event):
    """The signal came, with its id as the answer's `note`, or the time ran out."""

    id: str
    answer: Answer


@dataclass(slots=True, kw_only=True)
class WaitWithdrawn(Event):
    """The step no longer waits. A signal that the step had been given goes to the next wait."""

    id: str


@dataclass(slots=True, kw_only=True)
class Steered(Event):
    """A message for the run's model has arrived. A later note of a step says that it was used."""

    id: str
    text: str
    by: str | None = None


@dataclass(slots=True, kw_only=True)
class HandedOff(Event):
    """An agent has given the conversation to another, for this turn and the later ones."""

    agent: str
    to: str
    reason: str = ""


@dataclass(slots=True, kw_only=True)
class ApprovalInherited(Event):
    """In a fork: a kept approval step got a yes in the original. It asks again before an effect."""

    approval: Approval
    answer: Answer


@dataclass(slots=True, kw_only=True)
class EffectsInherited(Event):
    """Effects of unknown outcome, in earlier turns or in a fork's original. An equal call asks."""

    effects: tuple[Effect, ...]


@dataclass(slots=True, kw_only=True)
class CompensationsInherited(Event):
    """In a fork: the original run responded to a failure below this step with these steps."""

    steps: tuple[str, ...]


@dataclass(slots=True, kw_only=True)
class Noted(Event):
    """A decision or a choice, recorded once per step and `name`."""

    name: str
    data: Json = None
    topic: Topic = ""


@dataclass(slots=True, kw_only=True)
class Published(Event):
    """A message. A step that runs again gives it the same `key`, and it is not published twice."""

    key: str
    type: str
    sender: str
    recipient: str | None = None
    correlation_id: str
    content: dict[str, Json] = field(default_factory=dict)
    taint: Taint = CLEAN


@dataclass(slots=True, kw_only=True)
class TextDelta(Event):
    """Streamed text. It goes to subscribers only; the whole reply is in the journal."""

    text: str
    thinking: bool = False
    for_user: bool = False
    """The text is a part of the run's answer, and not the work of a delegate or an earlier step."""


@dataclass(slots=True, kw_only=True)
class AdapterActivity(Event):
    """An adapter was set up, or ran an agent. It goes to subscribers only."""

    adapter: str
    agent: str
    phase: Literal["built", "started", "completed", "paused", "failed"]
    seconds: float | None = None
    error: Failure | None = None


@dataclass(slots=True, kw_only=True)
class Progress(Event):
    """How far a batch or an evaluation has got. It goes to subscribers only."""

    done: int
    total: int
    failed: int = 0
