"""What `covey check` finds without effect among the rules and hooks of Claude Code's files."""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from covey.guard.hooks.protocol import names_of
from covey.guard.hooks.scripts import scripts_of
from covey.guard.project_guards import ProjectGuards
from covey.guard.rules import Rule, mcp_name
from covey.runtime.rule_checks import is_for_server


def idle_guards(
    guards: ProjectGuards,
    tools: Collection[str],
    servers: Collection[str],
    unasked: Collection[str],
    project: Path,
) -> Iterator[str]:
    """Each with its file and line. The tools of the `unasked` servers are not known."""
    entries: dict[tuple[str | None, str], list[Rule]] = {}
    for rule in guards.rules:
        entries.setdefault((rule.where, rule.text), []).append(rule)
    for (where, text), rules in entries.items():
        covers = any(rule.covers(tool) for rule in rules for tool in tools)
        if not (covers or any(is_for_server(rule, each) for rule in rules for each in unasked)):
            yield f'{where}: "{text}" has no effect in covey, which has no such tool.'
    names = [name for tool in tools for name in names_of(tool, servers)]
    for hook in chain(guards.hooks, *guards.agent_hooks.values()):
        may_match = any(mcp_name(each, "") in hook.matcher for each in unasked)
        if not (hook.matches(names) or may_match):
            why = f'"{hook.matcher}" matches no tool'
            yield f"{hook.where}: this hook has no effect in covey: {why}."
        for script in scripts_of(hook, project):
            if script.is_relative_to(project) and not script.exists():
                name = script.relative_to(project).as_posix()
                yield f"{hook.where}: this hook runs {name}, which does not exist."
