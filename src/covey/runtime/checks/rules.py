"""Finds `ask`, `deny` and `untrusted` rules that can match no tool, and so would guard nothing."""

import inspect
from collections.abc import Awaitable, Collection, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from covey.adapters.computer.ui_agent import UiAgent, tools_of_ui_agent
from covey.agents.model import ModelAgent
from covey.execution.calls import AgentCall, Call, Proceed
from covey.execution.context import frame_of
from covey.execution.protocols import Agent, Restriction, traits_of
from covey.execution.tool import existing_tools
from covey.guard.claude_rules import CLAUDE_TOOLS, parse_rules
from covey.guard.rules import STATE_TOOLS, Rule, mcp_name
from covey.guard.settings import PolicySettings
from covey.runtime.registry import Registry
from covey.tools import skill
from covey.tools.builtin import BUILTIN_NAMES
from covey.types.errors import Failure, unknown

_ALWAYS_KNOWN = (*BUILTIN_NAMES, *STATE_TOOLS, skill.NAME, "read_result", "tool_search")
_UI_TOOL_PREFIXES = ("browser", "computer")
# Code that uses one of these names creates tools whose names are unknown until it runs.
_MAKES_TOOLS = frozenset({"tool", "Tool", "ModelAgent"})


class Entry(NamedTuple):
    """One `ask`, `deny` or `untrusted` of a policy, as it is written."""

    verdict: str
    text: str
    agent: str | None = None

    @property
    def rules(self) -> tuple[Rule, ...]:
        return parse_rules("deny", self.text)

    @property
    def agent_prefix(self) -> str:
        return f'agent "{self.agent}": ' if self.agent else ""

    def __str__(self) -> str:
        return f'policy.{self.verdict}: "{self.text}"'


def entries_of(policy: PolicySettings) -> list[Entry]:
    return [
        Entry(verdict, text)
        for verdict in ("deny", "ask", "untrusted")
        for text in getattr(policy, verdict)
    ]


def own_entries(restrictions: Iterable[Restriction]) -> list[Entry]:
    """The rules from agents' `policy`. Restrictions from tool lists are checked separately."""
    return [Entry(r.verdict, r.text, r.agent) for r in restrictions if r.inherited]


@dataclass(frozen=True, slots=True)
class Unmatched:
    message: str
    is_certain: bool
    """False if some code creates tools at run time, since the rule may be for such a tool."""


class RuleChecker:
    def __init__(self, policy: PolicySettings, registry: Registry, servers: Collection[str]):
        self.policy = entries_of(policy)
        self._registry = registry
        self._servers = servers

    def unmatched(self, entry: Entry, agents: Iterable[Agent] = ()) -> Unmatched | None:
        """Check a rule against the registered agents and `agents`, without calling MCP servers."""
        if self._matches(entry, _ALWAYS_KNOWN) or self._matches(entry, self._registry.own_tools):
            return None
        if any(is_for_server(rule, server) for rule in entry.rules for server in self._servers):
            return None
        all_agents = _with_members([*agents, *self._registry.agents.values()])
        names = self.names(all_agents)
        broken = [name for problem in self._registry.problems for name in problem.names]
        # Code may pass a tool to `ctx.call_tool` that no runtime or agent lists.
        if self._matches(entry, [*names, *broken, *(tool.name for tool in existing_tools())]):
            return None
        prefix, dot, _ = entry.rules[0].tool.partition(".")
        is_for_ui = dot and prefix in _UI_TOOL_PREFIXES
        if is_for_ui and not any(name.startswith(f"{prefix}.") for name in names):
            return None  # Only a UI agent of that kind can list these tools.
        candidates = [*names, *(f"{server}.*" for server in self._servers)]
        return Unmatched(_message(entry, candidates), not any(map(_makes_tools, all_agents)))

    def unmatched_on(self, server: str, offered: Collection[str], entry: Entry) -> str | None:
        """The problem if a rule is only for this server, and matches no tool that it offers."""
        servers = [s for s in self._servers if any(is_for_server(r, s) for r in entry.rules)]
        if servers != [server] or self._matches(entry, offered):
            return None
        others = self.names(self._registry.agents.values())
        return None if self._matches(entry, others) else _message(entry, offered)

    def problem_on(
        self, server: str, offered: Collection[str], restrictions: Iterable[Restriction]
    ) -> str | None:
        """The first problem that `unmatched_on` finds in the policy or in `restrictions`."""
        for entry in (*self.policy, *own_entries(restrictions)):
            if message := self.unmatched_on(server, offered, entry):
                return entry.agent_prefix + message
        return None

    def names(self, agents: Iterable[Agent]) -> list[str]:
        """The tools that are known without asking a server."""
        names = [*_ALWAYS_KNOWN, *self._registry.own_tools]
        for agent in agents:
            if isinstance(agent, ModelAgent):
                names += [each.name for each in agent.toolset.wanted if not isinstance(each, str)]
            elif isinstance(agent, UiAgent):
                names += [tool.name for tool in tools_of_ui_agent(agent)]
        return names

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware for what `preflight` cannot see: resumes, and agents chosen at run time."""
        assert isinstance(call, AgentCall)
        frame = frame_of(call.ctx)
        entries = own_entries(traits_of(call.target).restrictions)
        for entry in [*self.policy, *entries] if frame.scope.depth == 0 else entries:
            if (found := self.unmatched(entry, [call.target])) and found.is_certain:
                return frame.run.suspend_with_error(
                    frame, Failure("config", entry.agent_prefix + found.message)
                )
        return proceed(call)

    @staticmethod
    def _matches(entry: Entry, tools: Iterable[str]) -> bool:
        rules = entry.rules
        return any(rule.covers(tool) for tool in tools for rule in rules)


def is_for_server(rule: Rule, server: str) -> bool:
    """Whether the rule could cover one of the server's tools, whatever those are called."""
    literal, *rest = rule.tool.replace("?", "*").replace("[", "*").split("*")
    prefixes = (each.casefold() for each in (f"{server}.", f"{server}__", mcp_name(server, "")))
    return any(literal.startswith(p) or (bool(rest) and p.startswith(literal)) for p in prefixes)


def _message(entry: Entry, tools: Iterable[str]) -> str:
    name = entry.text.partition("(")[0].strip()
    tools = [*tools]
    if name.startswith("mcp__"):
        tools = [mcp_name(*tool.rsplit(".", 1)) if "." in tool else tool for tool in tools]
    elif name.casefold() in map(str.casefold, CLAUDE_TOOLS) or name[0].isupper():
        tools += CLAUDE_TOOLS
    problem = unknown("tool", name, tools)
    advice = problem.removeprefix(f'unknown tool "{name}". ')
    if not advice.startswith("Did you mean"):
        advice = "Correct the rule or remove it; `covey tools` lists the tools."
    return f"{entry} matches no tool. {advice}"


def _with_members(agents: Iterable[Agent]) -> list[Agent]:
    """`agents`, and at any depth the members that workflows hold as objects."""
    found = {id(agent): agent for agent in agents}
    waiting = list(found.values())
    for agent in waiting:
        for member in traits_of(agent).members:
            if not isinstance(member, str) and id(member) not in found:
                found[id(member)] = member
                waiting.append(member)
    return waiting


def _makes_tools(agent: Agent) -> bool:
    """Whether the agent's code, or a user's function that the code calls, defines tools."""
    waiting = [getattr(agent, "function", None) or agent.run]
    seen = set()
    for each in waiting:
        function = inspect.unwrap(getattr(each, "__func__", getattr(each, "func", each)))
        if not inspect.isfunction(function) or function in seen or _is_in_covey(function):
            continue
        seen.add(function)
        names = set(_names_in(function.__code__))
        if names & _MAKES_TOOLS:
            return True
        waiting += [function.__globals__.get(name) for name in names]
        waiting += inspect.getclosurevars(function).nonlocals.values()
    return False


def _is_in_covey(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("covey.")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
