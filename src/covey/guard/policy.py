"""Decides whether a tool call goes ahead, waits for an answer or is refused."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.execution.calls import Call, ModelCall, Proceed, ToolCall
from covey.execution.context import Context, frame_of
from covey.execution.decisions import Allow, Ask, Decision, Deny
from covey.execution.frame import Frame
from covey.execution.protocols import Restriction
from covey.guard.bounds import CURRENT_BOUNDS, Bounds
from covey.guard.decisions import Refusal, note, refuse
from covey.guard.document_rules import DocumentRules
from covey.guard.git_credentials import GitCredentials
from covey.guard.grants.guardian import Guardian
from covey.guard.project_guards import ProjectGuards
from covey.guard.rules import Rule
from covey.guard.sandbox.settings import GAPS
from covey.guard.settings import PolicySettings
from covey.guard.subjects import RuleMatch, match_rules
from covey.guard.taint.files import FileTaints, stored_name
from covey.guard.taint.rule import ExposureRule, ask_before_step
from covey.guard.workspace import Place, Workspace
from covey.types.outcome import Risk
from covey.types.values import Json, clip

if TYPE_CHECKING:
    from covey.guard.sandbox.sandbox import Sandbox

MAX_CACHED = 1000


class Policy:
    """The policy middleware. A change to the settings or code in `project` needs a person."""

    def __init__(
        self,
        settings: PolicySettings,
        project: Path,
        journal: Path | None,
        sandbox: Callable[[], "Sandbox"],
        guardian: Guardian,
        guards: Callable[[], ProjectGuards],
        git: GitCredentials,
        exposure: ExposureRule,
        files: FileTaints,
        documents: DocumentRules,
    ) -> None:
        self._exposure, self._files, self._documents = exposure, files, documents
        self._settings = settings
        self._project = project
        self._journal = journal
        self._sandbox = sandbox
        self._guardian = guardian
        self._guards, self._bound_guards = guards, guards()
        self._git = git
        self._bounds: dict[tuple[object, ...], Bounds] = {}

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        assert isinstance(call, ToolCall)
        call, bounds = await self._enforce(call)
        token = CURRENT_BOUNDS.set((call.ctx, bounds))
        try:
            return await proceed(call)
        except Refusal as refusal:  # The tool met a forbidden path or host while it ran.
            refuse(frame_of(call.ctx), refusal)
        finally:
            CURRENT_BOUNDS.reset(token)

    def drop_denied_provider_tools(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """A resume or a fork replays the offer of a provider's tool, but obeys a newer `deny`."""
        assert isinstance(call, ModelCall)
        request, frame = call.request, frame_of(call.ctx)
        for spec in request.provider_tools:
            name = spec.name.replace("__", ".")
            rules = self._bounds_for(call.ctx, own_rules(frame)).workspace.rules
            if rule := next((r for r in rules if r.verdict == "deny" and r.covers(name)), None):
                note(frame, "deny", rule.text, of=rule.agent)
                request = replace(request, tools=tuple(t for t in request.tools if t is not spec))
        return proceed(call if request is call.request else call.replace(request=request))

    async def permit(self, call: ToolCall) -> ToolCall:
        """Decide again about a call whose arguments have changed. Raises if it is denied."""
        return (await self._enforce(call))[0] if call.action == "tool" else call

    async def _enforce(self, call: ToolCall) -> tuple[ToolCall, Bounds]:
        """Record the decision, and return the call with it or raise its refusal."""
        frame = frame_of(call.ctx)
        decision, bounds = await self._decide(call)
        facts = {"risk": decision.risk, **decision.facts}
        match decision:
            case Deny():
                refuse(frame, Refusal(decision.reason, decision.rule), **facts)
            case Allow():
                note(frame, "allow", decision.rule, **facts)
            case Ask():
                note(frame, "ask", decision.rule, **facts)
                try:  # Nobody is asked about a call that could not run anyway.
                    await self._guardian.require_grants(call)
                except Refusal as refusal:
                    refuse(frame, refusal)
        return call.replace(decision=decision), bounds

    def bounds(self, call: Call) -> Bounds:
        """The bounds of the run's policy, without any agent's own rules."""
        return self._bounds_for(call.ctx, ())

    def workspace(self, frame: Frame) -> Workspace:
        return self._bounds_for(Context(frame), ()).workspace

    def check_step(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware for `ctx.step`. No rule names a step, but an exposed model may cause one."""
        assert isinstance(call, ToolCall)
        state = frame_of(call.ctx).state
        if state.input_taint.sources and (ask := ask_before_step(call, self.bounds(call))):
            note(frame_of(call.ctx), "ask", ask.rule, risk=ask.risk, **ask.facts)
            call = call.replace(decision=ask)
        return proceed(call)

    def _bounds_for(self, ctx: Context, own: tuple[Restriction, ...]) -> Bounds:
        """`own` are the rules of an agent and of all its callers."""
        if (guards := self._guards()) is not self._bound_guards:  # The project was reloaded.
            self._bounds, self._bound_guards = {}, guards
        frame = frame_of(ctx)
        worktree, original = frame.scope.worktree, frame.run.workspace
        root, untrusted = worktree or original, self._documents.untrusted
        hidden = self._documents.hidden_from(ctx.user, ctx.labels)
        key: tuple[object, ...] = (worktree, original, own)
        if hidden or untrusted:  # Anchored for each call, since a link to the documents may change.
            key += (*Workspace(original, self._project).anchored([*hidden, *untrusted]),)
        if (bounds := self._bounds.get(key)) is None:
            if len(self._bounds) >= MAX_CACHED:  # Each worktree has its own.
                self._bounds.clear()
            rules, paths = self._settings.rules(own, [*guards.rules, *hidden]), self._settings.paths
            workspace = Workspace(
                root, self._project, self._journal, rules, paths, guards.scripts, original
            )
            bounds = self._bounds[key] = Bounds(
                workspace,
                self._sandbox,
                self._guardian,
                self._files,
                workspace.anchored([*untrusted, *self._settings.source_rules()]),
            )
        return bounds

    async def _decide(self, call: ToolCall) -> tuple[Decision, Bounds]:
        """The decision, and the bounds that the tool must keep to while it runs."""
        frame, risk = frame_of(call.ctx), self._default_risk(call)
        own = own_rules(frame)
        bounds = self._bounds_for(call.ctx, own)
        if own and (scope := _scope_of(call, own)):
            bounds = replace(bounds, scope=scope)
        try:
            matched = _match_or_deny(call, bounds)
            if isinstance(matched, Deny):
                return replace(matched, risk=risk), bounds
            if call.tool.read_only and not (matched.place or call.tool.sandboxed):
                self._git.learn_if_stale(self._project, call.ctx.workspace)
            elif call.kind != "state":
                path = matched.place.path if matched.place else call.ctx.workspace
                self._git.learn(self._project, path)
            decision, bounds = await self._allow_or_ask(call, matched, bounds, risk)
            if matched.place and call.name in ("write", "edit") and isinstance(decision, Ask):
                facts = {**decision.facts, **_file_facts(matched.place, bounds.workspace)}
                decision = replace(decision, facts=facts)
            return decision, bounds
        except Refusal as refusal:  # Such as a path outside the workspace.
            return Deny(refusal.rule, risk, reason=str(refusal)), bounds

    async def _allow_or_ask(
        self, call: ToolCall, matched: RuleMatch, bounds: Bounds, risk: Risk
    ) -> tuple[Allow | Ask, Bounds]:
        tool, rules, place = call.tool, matched.rules, matched.place
        question = f"Let {call.agent} call {call.name}" + (f" on {place.relative}" if place else "")
        if place and tool.has_effects and bounds.workspace.needs_person(place):
            question += ", one of the project's own files?"
            question += " Only an allow rule that spells out the path skips this question."
            return Ask("project files", "high", question=question, needs_person=True), bounds
        if tool.sandboxed and (gaps := await self._sandbox().gaps(bounds.workspace)):
            lacks = "; ".join(f"{GAPS[gap]} ({gap})" for gap in gaps)
            question += f" without full protection? Here {lacks}. See policy.sandbox.accept."
            ask = Ask(
                "sandbox", "high", {"unprotected": gaps}, question=question, needs_person=True
            )
            return ask, replace(bounds, waived=gaps)
        if rules:
            rule, facts, asks = _text_of(rules), {"of": rules[0].agent}, rules[0].verdict == "ask"
        else:
            rule, facts, approval = "default", {}, tool.approval
            asks = await approval(call.arguments, call.ctx) if callable(approval) else approval
        is_allowed = bool(rules) and not asks
        is_tainted = bool(frame_of(call.ctx).state.input_taint)
        if is_tainted and not is_allowed and (exposed := await self._exposure.ask(call, bounds)):
            return exposed, bounds
        if asks:
            return Ask(rule, risk, facts, question=f"{question}?"), bounds
        return Allow(rule, risk, facts), bounds

    def _default_risk(self, call: ToolCall) -> Risk:
        tool, sandbox = call.tool, self._settings.sandbox
        if tool.sandboxed and (sandbox.network or sandbox.backend == "none"):
            return "high"
        if tool.risk:
            return tool.risk
        if tool.approval or tool.resource:
            return "high"
        return "medium" if tool.has_effects else "low"


def _file_facts(place: Place, workspace: Workspace) -> dict[str, Json]:
    """What another process needs to show an approver a diff, and cannot work out by itself."""
    assert workspace.home is not None
    is_worktree = workspace.root != workspace.original
    return {
        "workspace": stored_name(workspace.original, workspace.home),
        "worktree": stored_name(workspace.root, workspace.home) if is_worktree else None,
        "readable": place.relative if workspace.may_read(place) else None,
    }


def own_rules(frame: Frame) -> tuple[Restriction, ...]:
    rules, agent = frame.scope.restrictions, frame.scope.agent
    return rules and tuple(rule for rule in rules if rule.inherited or rule.agent == agent)


def _match_or_deny(call: ToolCall, bounds: Bounds) -> RuleMatch | Deny:
    """The rules that match the call's path, command or host, unless the call is denied."""
    workspace = bounds.workspace
    rules = [rule for rule in workspace.rules if _applies_to(rule, call)]
    for rule in rules:
        if rule.verdict == "deny" and rule.pattern is None:
            return _denial(call, rule)
    if call.tool.check:
        call.tool.check(call.arguments)
    matched = match_rules(call, rules, workspace)
    if denying := [rule for rule in matched.rules if rule.verdict == "deny"]:
        is_command = call.tool.subject == "command"
        return _command_denial(call, denying) if is_command else _denial(call, denying[0])
    if bounds.scope and not match_rules(call, bounds.scope, workspace).rules:
        listed = ", ".join(rule.text for rule in bounds.scope)
        reason = f"this call is denied, since {call.agent} has only {listed}"
        return Deny(listed, facts={"of": call.agent}, reason=reason)
    return matched


def _scope_of(call: ToolCall, own: Sequence[Restriction]) -> list[Rule]:
    """The agent's `only` rules for this tool. They match like `allow`, but skip no approval."""
    rules = (Rule.parse("allow", r.text, r.agent) for r in own if r.verdict == "only")
    name = call.name.casefold()  # A server's name stands for all its tools.
    return [r for r in rules if fnmatchcase(name, r.tool) or name.startswith(f"{r.tool}.")]


def _applies_to(rule: Rule, call: ToolCall) -> bool:
    # A program can read and write files. The sandbox enforces the other rules on those.
    asks_about_files = rule.verdict == "ask" and rule.pattern is None and rule.covers("edit")
    return rule.covers(call.name) or (call.tool.sandboxed and asks_about_files)


def _denial(call: ToolCall, rule: Rule) -> Deny:
    reason = f"this call of {call.name} is denied by the {rule}"
    return Deny(rule.text, facts={"of": rule.agent}, reason=reason)


def _command_denial(call: ToolCall, rules: Sequence[Rule]) -> Deny:
    line = str(call.arguments.get("command") or "")
    for rule in rules:
        if rule.restricted_in(line, literally=True) is not None:
            return _denial(call, rule)
    rule = rules[0]
    message = (
        f"this call of {call.name} is denied, because the {rule} cannot be checked against "
        f"`{clip(rule.restricted_in(line) or line, 100)}`: a variable, a substitution or a "
        "wildcard there could make it a command that the rule forbids. Write out the program's "
        "name and its arguments, such as ./run.sh for $(pwd)/run.sh, or a file's name for $f."
    )
    return Deny(rule.text, facts={"of": rule.agent}, reason=message)


def _text_of(rules: Sequence[Rule]) -> str:
    """A command of several parts may be allowed by several rules."""
    first = rules[0]
    in_parts = first.verdict == "allow" and first.tool == "shell" and first.pattern
    return ", ".join(rule.text for rule in rules) if in_parts else first.text
