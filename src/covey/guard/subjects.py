"""Which rules apply to a call, going by the path, command, host or name that it is about."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from covey.execution.calls import ToolCall
from covey.guard.commands import permits, plain_commands
from covey.guard.decisions import Refusal
from covey.guard.hosts import Site
from covey.guard.rules import Rule
from covey.guard.workspace import Place, Workspace

_NON_CANONICAL_URI = re.compile(r"[/:]\.\.?([/?#]|$)|[^:/]//|:////|\\|[\x00-\x1f]|^\s|\s$")


@dataclass(frozen=True, slots=True)
class RuleMatch:
    rules: Sequence[Rule]
    """The rules that apply, the strictest first."""
    place: Place | None = None


def match_rules(call: ToolCall, rules: Sequence[Rule], workspace: Workspace) -> RuleMatch:
    """Select from the tool's `rules`. Raises `Refusal` for a path that no rule can allow."""
    given = str(call.arguments.get(call.tool.subject or "") or "")
    match call.tool.subject:
        case "path":
            from covey.guard.spelling import require_plain_spelling

            place = workspace.locate(given or ".")
            applying = [rule for rule in rules if place.is_under(rule)]
            if not any(rule.verdict == "deny" for rule in applying):
                require_plain_spelling(given, workspace.root)
            return RuleMatch(applying, place)
        case "command":
            return RuleMatch(_rules_for_command(given, rules))
        case "url":
            site = Site.of(given)
            return RuleMatch([rule for rule in rules if rule.matches_site(site)])
        case "uri":
            return RuleMatch(_rules_for_uri(given, rules))
        case "agent" | "resource" | "name":
            return RuleMatch([rule for rule in rules if rule.matches_name(given.strip())])
        case None:
            # A pattern cannot be evaluated here, so keep such restrictions and drop such allows.
            return RuleMatch([rule for rule in rules if rule.pattern is None or rule.restricts])


def _rules_for_uri(uri: str, rules: Sequence[Rule]) -> list[Rule]:
    """Only the server knows what a URI means, so rules see it both as written and decoded."""
    spellings = {uri, unquote(uri)}
    has_patterns = any(rule.pattern for rule in rules)
    if has_patterns and _NON_CANONICAL_URI.search(unquote(uri)):
        raise Refusal(f'write {uri} without ".", ".." or an empty part in its path.', "spelling")
    return [r for r in rules if (any if r.restricts else all)(map(r.matches_name, spellings))]


def _rules_for_command(line: str, rules: Sequence[Rule]) -> list[Rule]:
    """An ask or deny rule applies if any command matches. Allow rules must cover every command."""
    restrictions = [r for r in rules if r.restricts and r.restricted_in(line) is not None]
    permissions = [rule for rule in rules if not rule.restricts]
    if whole := [rule for rule in permissions if rule.pattern is None]:
        return restrictions + whole
    used = []
    for command in plain_commands(line) or ():
        if not (fitting := [rule for rule in permissions if permits(rule.words, command)]):
            return restrictions
        used.append(fitting[0])
    return restrictions + list(dict.fromkeys(used))
