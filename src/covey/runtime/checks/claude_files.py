"""Finds rules and hooks in Claude Code's files that have no effect, for `covey check`."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from covey.guard.hooks.protocol import names_of
from covey.guard.hooks.scripts import scripts_of
from covey.guard.rules import Rule, mcp_name
from covey.guard.sandbox.history import history_of
from covey.guard.sandbox.scan import scan_workspace
from covey.guard.workspace import Workspace
from covey.runtime.checks.rules import is_for_server
from covey.runtime.registry import Registry
from covey.tools import delegate
from covey.types.errors import ToolError


def unknown_delegate(rules: Iterable[Rule], registry: Registry) -> str | None:
    """The problem if a rule such as `delegate(publisher)` names no agent. Code may create it."""
    for rule in rules:
        if rule.tool == delegate.NAME and (name := rule.pattern):
            is_known = registry.find(name) or registry.is_broken(name)
            if not (is_known or any(map(rule.matches_name, registry.agents))):
                return f'"{rule.text}" names an {registry.unknown_agent(name)}'
    return None


def ineffective_guards(
    registry: Registry,
    tools: Collection[str],
    servers: Collection[str],
    unreachable: Collection[str],
    project: Path,
) -> Iterator[str]:
    """Warnings, each with its file and line. The tools of `unreachable` servers are unknown."""
    guards = registry.guards
    entries: dict[tuple[str | None, str], list[Rule]] = {}
    for rule in guards.rules:
        entries.setdefault((rule.where, rule.text), []).append(rule)
    for (where, text), rules in entries.items():
        covers = any(rule.covers(tool) for rule in rules for tool in tools)
        if not (covers or any(is_for_server(rule, each) for rule in rules for each in unreachable)):
            yield f'{where}: "{text}" has no effect in covey, which has no such tool.'
        if problem := unknown_delegate(rules, registry):
            yield f"{where}: {problem}"
    names = [name for tool in tools for name in names_of(tool, servers)]
    for hook in chain(guards.hooks, *guards.agent_hooks.values()):
        may_match = any(mcp_name(each, "") in hook.matcher for each in unreachable)
        if not (hook.matches(names) or may_match):
            why = f'"{hook.matcher}" matches no tool'
            yield f"{hook.where}: this hook has no effect in covey: {why}."
        for script in scripts_of(hook, project):
            if script.is_relative_to(project) and not script.exists():
                name = script.relative_to(project).as_posix()
                yield f"{hook.where}: this hook runs {name}, which does not exist."


def rules_hiding_git(workspace: Workspace) -> Iterator[tuple[Rule, str]]:
    """The rules that hide a tracked file, and so the whole repository, each with its warning."""
    rules = [rule for rule in workspace.rules if rule.restricts and rule.covers("read")]
    rules = [rule for rule in rules if rule.verdict == "deny" or rule.pattern]
    if not rules or not (workspace.root / ".git").is_dir():
        return
    try:
        files = history_of(workspace, scan_workspace(workspace, modules=False).hidden).closed_by
    except ToolError:  # The workspace is too large for any command.
        return
    for rule in rules:
        if file := next(filter(rule.matches_path, files), None):
            warning = (
                f'"{rule.text}" hides {file}, which git tracks. So .git is hidden from commands '
                "too, and git does not work in them. Narrow the rule, or stop tracking the file "
                "with git rm --cached."
            )
            yield rule, warning
