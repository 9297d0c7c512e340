"""The bodies of requests and responses, as the OpenAPI document gives them."""

from base64 import b64decode
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from covey.runtime.amendments import Amendments
from covey.runtime.run_options import ResumeOptions, RunOptions
from covey.types.errors import ConfigError
from covey.types.events import Action
from covey.types.feedback import Verdict
from covey.types.limits import Budget, Limits
from covey.types.messages import File
from covey.types.outcome import ApprovalKind, Risk, Status, WaitKind
from covey.types.schema import Options

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
FeedbackFilter = Literal["good", "bad", "any"]


class Body(Options):
    model_config = ConfigDict(defer_build=False)  # FastAPI needs the schema at import.


class Terms(Body):
    budget: Budget | None = None
    limits: Limits | None = None
    model: str | None = Field(default=None, description="The provider/model for every agent.")

    def terms(self) -> ResumeOptions:
        return {"budget": self.budget, "limits": self.limits, "model": self.model}


class Attachment(Body):
    name: str
    base64: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]*={0,2}$")]
    encoding: str | None = Field(default=None, description="Needed for text that is not UTF-8.")

    def file(self) -> File:
        try:
            return File(self.name, b64decode(self.base64, validate=True), encoding=self.encoding)
        except ValueError as error:
            raise ConfigError(f"the file {self.name} is not in base64: {error}") from None


class Start(Terms):
    agent: str
    prompt: str = ""
    input: Any = None
    files: list[Attachment] = Field(default_factory=list)
    id: str | None = Field(default=None, description="Makes the request idempotent.")
    session: str | None = Field(default=None, description="The conversation to continue.")
    user: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    correlation_id: str | None = None

    def options(self) -> RunOptions:
        return {
            "budget": self.budget,
            "limits": self.limits,
            "model": self.model,
            "input": self.input,
            "files": [each.file() for each in self.files],
            "id": self.id,
            "session": self.session,
            "user": self.user,
            "labels": self.labels,
            "correlation_id": self.correlation_id,
        }


class Resume(Terms):
    keep: list[str] = Field(
        default_factory=list, description="Steps whose recorded result is kept."
    )
    keep_all: bool = False
    redo: list[str] = Field(
        default_factory=list, description="Steps to run again, effects included."
    )
    last_event: int | None = Field(
        default=None,
        ge=0,
        lt=2**62,
        description="The run's `last_event` as you saw it. Makes the request idempotent.",
    )

    def amendments(self) -> Amendments:
        return Amendments.of(self.keep, self.keep_all, self.redo)


class Fork(Terms):
    step: str = Field(description="The key of the first step to run again.")
    id: str | None = Field(default=None, description="Makes the request idempotent.")


class Signal(Body):
    data: Any = None
    id: str | None = Field(default=None, description="Makes the request idempotent.")


class Steer(Body):
    text: str
    id: str | None = Field(default=None, description="Makes the request idempotent.")


class Reply(Steer):
    text: str = ""
    question: str | None = Field(default=None, description="Answer only the wait with this id.")
    input: Any = Field(default=None, description="For a question with a schema, as data.")


class Rejection(Body):
    note: str = ""
    data: Any = Field(default=None, description="An answer for the code that asked.")


class Consent(Rejection):
    arguments: dict[str, Any] | None = Field(
        default=None, description="The full, corrected arguments."
    )


class GiveFeedback(Body):
    good: StrictBool
    note: str = ""
    expected: Any = Field(default=None, description="The result that the run should have had.")


class UndoTrace(Body):
    source: str
    digest: str | None = Field(
        default=None, description="The trace's `digest` as you saw it. If that has changed, 409."
    )


class Write(Body):
    value: Any
    ttl: float | None = None
    if_version: int | None = None


class Controls(Body):
    paused: bool | None = None
    throttle: float | None = None


class Shape(BaseModel):
    """Later versions may add fields."""

    model_config = ConfigDict(extra="allow")


class Failure(Shape):
    kind: str
    message: str


class Problem(Shape):
    error: Failure


class Usage(Shape):
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost_usd: float | None = Field(description="Null if a price is unknown.")
    saved_usd: float | None = Field(description="What the provider's prompt cache saved.")


class Wait(Shape):
    id: str
    kind: WaitKind
    step: str
    name: str
    until: Time | None


class Approval(Shape):
    id: str
    run: str
    step: str
    agent: str
    kind: ApprovalKind
    question: str
    data: Any = Field(description="For a tool call, the exact arguments.")
    tool: str | None
    diff: str | None = Field(description="For an edit, the change as a unified diff.")
    expires_at: Time | None
    risk: Risk | None
    needs_person: bool


class Approvals(Shape):
    approvals: list[Approval]
    total: int


class RunSummary(Shape):
    run: str
    agent: str
    status: Status
    title: str
    user: str | None
    session: str | None
    labels: dict[str, str]
    parent: str | None = Field(description="The batch or evaluation that started this run.")
    usage: Usage
    started_at: Time
    updated_at: Time
    waits: list[Wait]


class Runs(Shape):
    runs: list[RunSummary]
    next: str | None = Field(description="Pass this as `before` for the next page.")


class Change(Shape):
    step: str
    diff: str = Field(description="From the step's recorded input to its current input.")
    new_step: str | None = Field(description="The key to redo if this is a different call.")


class Source(Shape):
    name: str = Field(description="A tool, a remote agent or `webhook`.")
    subject: str = Field(description="The address, the file or the trigger, if there is one.")
    step: str = Field(description="The step that read the text, as RUN/STEP.")


Sources = Annotated[list[Source], Field(description="The first five untrusted sources.")]


class Citation(Shape):
    id: str = Field(description="As the result has it.")
    source: str = Field(description="The file's path in the project.")
    location: str = Field(description="The heading, and the page or the lines, in words.")
    heading: str
    page: int | None
    lines: tuple[int, int] | None = Field(description="The first and the last.")
    text: str = Field(description="The passage as it was when it was retrieved.")


class Run(RunSummary):
    prompt: str
    input: Any
    files: list[str]
    by: str | None
    forked_from: str | None
    forks: list[str] = Field(description="The 20 newest runs that were forked from this run.")
    undo: str | None = Field(description="The run that undoes this run.")
    result: Any = Field(description="The result, or any partial work if the run has not completed.")
    error: Failure | None
    failed_step: str | None = Field(description="The key of the step where the error began.")
    approvals: list[Approval]
    changes: list[Change] = Field(description="The steps that stopped the run as `changed`.")
    budget: dict[str, Any] = Field(description="The caps, `usd` and `tokens`. Null is no cap.")
    working_seconds: float = Field(description="Excludes time spent suspended or stopped.")
    last_event: int
    sources: Sources
    citations: list[Citation] = Field(description="The passages that the result cites.")


class Feedback(Shape):
    verdict: Verdict
    note: str
    expected: Any
    by: str | None
    at: Time
    step: str | None = Field(description="The step that an approver corrected or rejected.")


class RunFeedback(Shape):
    feedback: list[Feedback]
    verdict: Verdict | None = Field(
        description="The staff's latest opinion, or an approver's objection, or else a user's."
    )


class Step(Shape):
    key: str
    depth: int
    action: Action
    name: str
    about: str
    status: Status
    error: Failure | None
    started_at: Time
    seconds: float | None
    usage: Usage
    span: tuple[float, float] = Field(description="The start and end, in `working_seconds`.")
    run: str | None = Field(default=None, description="On a cluster, the child run for this step.")
    retry_count: int
    corrected: bool = Field(description="An approver changed the call's arguments.")
    sources: Sources
    decisions: list[dict[str, Any]] = Field(description="The routes and detours that were taken.")


class StepDetail(Step):
    request: Any = Field(default=None, description="Set for a model call, as is `reply`.")
    reply: Any = None
    input: Any = Field(default=None, description="Set for any other step, as is `result`.")
    result: Any = None
    attempts: list[dict[str, Any]] = Field(default_factory=list)
    retries: list[Failure] = Field(default_factory=list)
    approvals: list[dict[str, Any]] = Field(default_factory=list)


class Steps(Shape):
    steps: list[Step]
    total: int
    offset: int


class Agent(Shape):
    name: str
    description: str
    kind: str
    tools: list[str]
    input_schema: Any
    output_schema: Any
    file: str | None


class Mistake(Shape):
    file: str | None
    line: int | None
    message: str


class Project(Shape):
    name: str
    problems: list[Mistake] = Field(description="Until fixed, the last valid version is served.")
    needs_restart: list[str] = Field(description="Changed files that are read only at the start.")


class Finding(Shape):
    subject: str
    state: Literal["ok", "absent", "problem"]
    detail: str


class Spend(Usage):
    agent: str
    model: str
    runs: int


class Entry(Shape):
    key: str
    value: Any
    version: int
    by: str | None
    at: Time
    expires_at: Time | None


class Entries(Shape):
    entries: list[Entry]
    total: int


class BoardChange(Shape):
    at: Time
    by: str
    change: dict[str, Any] = Field(description="Has `written`, `deleted`, `paused` or `throttle`.")


class BoardTrail(Shape):
    entries: list[BoardChange]
    total: int


class Messages(Shape):
    messages: list[dict[str, Any]]
    total: int


class Trail(Shape):
    entries: list[dict[str, Any]] = Field(description="As `covey audit --json` prints them.")
    total: int


class Trace(Shape):
    source: str
    runs: list[dict[str, Any]]
    effects: list[dict[str, Any]]
    memories: list[dict[str, Any]]
    digest: str = Field(description="Changes when the effects or the memories do.")


class TracePlan(Trace):
    plan: list[dict[str, Any]] = Field(description="Each effect's `undo`, `status` and `ends_run`.")


class TraceUndone(TracePlan):
    undos: list[dict[str, Any]] = Field(description="The outcomes of the undo runs.")


class Conversation(Shape):
    turns: list[dict[str, Any]]
    total: int
