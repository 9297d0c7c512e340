"""The names under which agents from Markdown files are found."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from covey.agents.model import ModelAgent
from covey.project.discovery import stem_of
from covey.project.source import Source

_CLAUDE_AGENTS = ("Explore", "Plan", "general-purpose", "claude-code-guide", "statusline-setup")


class MarkdownAgent(NamedTuple):
    agent: ModelAgent
    source: Source

    @property
    def stem(self) -> str:
        return stem_of(Path(self.source.name))

    @property
    def path(self) -> str:
        """The path of the agent's file, without the extension."""
        return f"{self.source.name.rpartition('/')[0]}/{self.stem}"


def disambiguate(
    found: Sequence[MarkdownAgent], others: Collection[str]
) -> tuple[list[MarkdownAgent], dict[str, list[str]]]:
    """Returns the agents, and the agent names for each alias (a file's stem or a shared name).

    Agents that share a name are renamed to their paths. `others` are the names of agents not
    defined in Markdown; a clash with such a name is left for the loader to refuse.
    """
    by_name = defaultdict(list)
    for each in found:
        by_name[each.agent.name].append(each)
    named: list[MarkdownAgent] = []
    aliases: dict[str, list[str]] = {}
    for name, group in by_name.items():
        if len(group) == 1 or name in others:
            named += group
            continue
        paths = [each.path for each in group]
        aliases[name] = paths if len({*paths}) == len(paths) else [e.source.name for e in group]
        for (agent, source), path in zip(group, aliases[name], strict=True):
            source = source.with_warnings(f"{source.at('name')}: {ambiguous(name, aliases[name])}")
            named.append(MarkdownAgent(replace(agent, name=path), source))
    for each in named:
        # macOS may store an accent as a character of its own, which is not how people type it.
        typed = (normalize("NFC", text) for text in (each.stem, each.agent.name))
        for alias in {each.stem, *typed} - {each.agent.name}:
            if alias not in by_name and alias not in others:
                aliases.setdefault(alias, []).append(each.agent.name)
    return named, aliases


def drop_claude_delegates(written: MarkdownAgent, known: Collection[str]) -> MarkdownAgent:
    """Drops delegates that only Claude Code has. Any other unknown delegate remains a mistake."""
    agent, source = written
    team = agent.team or ()
    if not (absent := [name for name in team if name in _CLAUDE_AGENTS and name not in known]):
        return written
    warnings = [
        f'{source.mention(name, ("tools", "agents"))}: "{name}" is built into Claude Code, and '
        f"covey has no such agent. To delegate to one, write agents/{name}.md."
        for name in absent
    ]
    kept = [name for name in team if name not in absent]
    return MarkdownAgent(replace(agent, agents=kept), source.with_warnings(*warnings))


def ambiguous(name: str, candidates: Iterable[str]) -> str:
    listed = " or ".join(f'"{each}"' for each in candidates)
    return f'the agent "{name}" is ambiguous. Write {listed}, or rename one.'
