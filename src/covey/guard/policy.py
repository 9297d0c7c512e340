"""Decides whether a tool call goes ahead, waits for an answer or is refused."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.protocols import Restriction
from covey.guard.bounds import IN_FORCE, Bounds
from covey.guard.decisions import Refusal, note, refuse
from covey.guard.git_credentials import GitCredentials
from covey.guard.grants.guardian import Guardian
from covey.guard.project_guards import ProjectGuards
from covey.guard.rules import Rule
from covey.guard.sandbox.sandbox import Sandbox
from covey.guard.sandbox.settings import GAPS
from covey.guard.settings import PolicySettings
from covey.guard.subjects import Subject, subject_of
from covey.guard.workspace import Workspace
from covey.types.outcome import Risk
from covey.types.values import clip


class Policy:
    """The chain's policy link. `project` is the folder whose own files take a person to change."""

    def __init__(
        self,
        settings: PolicySettings,
        project: Path,
        journal: Path | None,
        sandbox: Sandbox,
        guardian: Guardian,
        guards: Callable[[], ProjectGuards],
        git: GitCredentials,
    ) -> None:
        self._settings = settings
        self._project = project
        self._journal = journal
        self._sandbox = sandbox
        self._guardian = guardian
        self._guards, self._bound_guards = guards, guards()
        self._git = git
        self._bounds: dict[tuple[Path, tuple[Restriction, ...]], Bounds] = {}

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        if not (isinstance(call, ToolCall) and call.action == "tool"):
            return await proceed(call)
        bounds = await self._judge(call)
        token = IN_FORCE.set((call.ctx, bounds))
        try:
            return await proceed(call)
        except Refusal as refusal:  # Of something that only showed as the tool worked.
            refuse(frame_of(call.ctx), refusal)
        finally:
            IN_FORCE.reset(token)

    async def permit(self, call: ToolCall) -> None:
        """Raise if the call is refused, and set the frame's `question` if it needs an answer."""
        if call.action == "tool":
            await self._judge(call)

    def _bounds_for(self, root: Path, own: tuple[Restriction, ...]) -> Bounds:
        """`own` are the rules of an agent and of all those above it."""
        if (guards := self._guards()) is not self._bound_guards:  # The project was reloaded.
            self._bounds, self._bound_guards = {}, guards
        if (root, own) not in self._bounds:
            rules, paths = self._settings.rules(own, guards.rules), self._settings.paths
            workspace = Workspace(root, self._project, self._journal, rules, paths, guards.scripts)
            self._bounds[root, own] = Bounds(workspace, self._sandbox, self._guardian)
        return self._bounds[root, own]

    async def _judge(self, call: ToolCall) -> Bounds:
        frame, tool = frame_of(call.ctx), call.tool
        frame.question, frame.needs_person, frame.risk = None, False, self._usual_risk(call)
        own = tuple(r for r in frame.restrictions if r.inherited or r.agent == frame.agent)
        bounds = self._bounds_for(call.ctx.workspace, own)
        try:
            subject = _unless_denied(call, bounds.workspace)
            if own and (scope := _scope_of(call, own)):
                _require_within(scope, call, bounds.workspace)
                bounds = replace(bounds, scope=scope)
            rules, place = subject.rules, subject.place
            if not tool.stateful:
                self._git.learn(self._project, place.path if place else call.ctx.workspace)
            question = f"Let {call.agent} call {call.name}" + (
                f" on {place.relative}" if place else ""
            )
            if place and tool.has_effects and bounds.workspace.takes_a_person(place):
                _for_a_person(call, f"{question}, one of the project's own files?", "project files")
            elif tool.sandboxed and (gaps := await self._sandbox.gaps(bounds.workspace)):
                bounds = replace(bounds, waived=gaps)
                lacks = "; ".join(f"{GAPS[gap]} ({gap})" for gap in gaps)
                question += f" without full protection? Here {lacks}. See policy.sandbox.accept."
                _for_a_person(call, question, "sandbox", unprotected=gaps)
            elif rules:
                frame.question = f"{question}?" if rules[0].verdict == "ask" else None
                note(frame, rules[0].verdict, _text_of(rules), of=rules[0].agent)
            else:
                asks = tool.approval
                asks = await asks(call.arguments, call.ctx) if callable(asks) else asks
                frame.question = f"{question}?" if asks else None
                note(frame, "ask" if asks else "allow", "default")
            if frame.question:  # Nobody is asked about a call that could not run anyway.
                await self._guardian.require_grants(call)
        except Refusal as refusal:
            refuse(frame, refusal)
        return bounds

    def _usual_risk(self, call: ToolCall) -> Risk:
        tool, sandbox = call.tool, self._settings.sandbox
        if tool.sandboxed and (sandbox.network or sandbox.backend == "none"):
            return "high"
        if tool.risk:
            return tool.risk
        if tool.approval or tool.resource:
            return "high"
        return "medium" if tool.has_effects else "low"


def _unless_denied(call: ToolCall, workspace: Workspace) -> Subject:
    rules = [rule for rule in workspace.rules if _is_about(rule, call)]
    for rule in rules:
        if rule.verdict == "deny" and rule.pattern is None:
            _deny(call, rule)
    if call.tool.check:
        call.tool.check(call.arguments)
    subject = subject_of(call, rules, workspace)
    if denying := [rule for rule in subject.rules if rule.verdict == "deny"]:
        if call.tool.subject == "command":
            _deny_command(call, denying)
        _deny(call, denying[0])
    return subject


def _scope_of(call: ToolCall, own: Sequence[Restriction]) -> list[Rule]:
    """They are read as strictly as permissions are, but spare the call no question."""
    rules = (Rule.parse("allow", r.text, r.agent) for r in own if r.verdict == "only")
    name = call.name.casefold()  # A server's name stands for all its tools.
    return [r for r in rules if fnmatchcase(name, r.tool) or name.startswith(f"{r.tool}.")]


def _require_within(scope: Sequence[Rule], call: ToolCall, workspace: Workspace) -> None:
    if not subject_of(call, scope, workspace).rules:
        listed = ", ".join(rule.text for rule in scope)
        refusal = Refusal(f"this call is denied, since {call.agent} has only {listed}", listed)
        refuse(frame_of(call.ctx), refusal, of=call.agent)


def _is_about(rule: Rule, call: ToolCall) -> bool:
    # A program can read and write. The sandbox upholds the other rules on those.
    asks_about_files = rule.verdict == "ask" and rule.pattern is None and rule.covers("edit")
    return rule.covers(call.name) or (call.tool.sandboxed and asks_about_files)


def _deny(call: ToolCall, rule: Rule) -> NoReturn:
    refusal = Refusal(f"this call of {call.name} is denied by the {rule}", rule.text)
    refuse(frame_of(call.ctx), refusal, of=rule.agent)


def _deny_command(call: ToolCall, rules: Sequence[Rule]) -> NoReturn:
    line = str(call.arguments.get("command") or "")
    for rule in rules:
        if rule.restricted_in(line, literally=True) is not None:
            _deny(call, rule)
    rule = rules[0]
    message = (
        f"this call of {call.name} is denied, because the {rule} cannot be checked against "
        f"`{clip(rule.restricted_in(line) or line, 100)}`: a variable, a substitution or a "
        "wildcard there could make it a command that the rule forbids. Write out the program's "
        "name and its arguments, such as ./run.sh for $(pwd)/run.sh, or a file's name for $f."
    )
    refuse(frame_of(call.ctx), Refusal(message, rule.text), of=rule.agent)


def _for_a_person(call: ToolCall, question: str, rule: str, **facts: object) -> None:
    frame = frame_of(call.ctx)
    frame.question, frame.needs_person, frame.risk = question, True, "high"
    note(frame, "ask", rule, **facts)


def _text_of(rules: Sequence[Rule]) -> str:
    """A command of several parts may owe its permission to several rules."""
    first = rules[0]
    in_parts = first.verdict == "allow" and first.tool == "shell" and first.pattern
    return ", ".join(rule.text for rule in rules) if in_parts else first.text
