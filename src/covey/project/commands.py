"""Slash commands: the prompts in `.claude/commands/`, and how their arguments are filled in."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from covey.guard.instruction_files import InstructionFile, markdown_under
from covey.project.importers.frontmatter import Keys, settings_in, split_frontmatter
from covey.project.skills import KEYS, PROSE, unused_in
from covey.types.errors import ConfigError

COMMANDS_FOLDER = ".claude/commands"
_PROSE = (*PROSE, "argument-hint")  # A hint such as `[file] [format]` is not a YAML list.
_KEYS = Keys({*KEYS, "arguments"}.__contains__, prose=_PROSE, lists=["arguments"])
_USED = ("description", "argument-hint", "arguments", "disable-model-invocation")


@dataclass(frozen=True, slots=True)
class Command:
    name: str
    """Without the slash. `git/commit.md` is `git:commit`."""
    description: str
    argument_hint: str
    template: str
    argument_names: Sequence[str] = ()
    warnings: Sequence[str] = ()
    """What the file asks for that has no effect. Each starts with its file and line."""

    def expand(self, arguments: str) -> str:
        """The prompt. A placeholder within the arguments stays as it was typed."""
        words, is_used = _words(arguments), False
        names = "".join(rf"|{re.escape(name)}(?![\w-])" for name in self.argument_names)
        placeholder = (
            rf"(?P<slashes>\\*)\$(?P<what>ARGUMENTS\[(?P<index>\d{{1,9}})\]|ARGUMENTS"
            rf"|(?P<short>\d{{1,9}})(?!\w){names})"
        )

        def filled(found: re.Match[str]) -> str:
            nonlocal is_used
            if found["slashes"] == "\\":
                return found[0][1:]
            if index := found["index"] or found["short"]:
                if int(index) >= len(words):
                    return found[0]
                value = words[int(index)]
            elif found["what"] == "ARGUMENTS":
                value = arguments
            else:
                value = "".join(words[self.argument_names.index(found["what"]) :][:1])
            is_used = True
            return found["slashes"] + value

        prompt = re.sub(placeholder, filled, self.template)
        return prompt if is_used or not arguments else f"{prompt}\n\nARGUMENTS: {arguments}"


def command_files(project: Path) -> dict[str, str]:
    """Each command's file, by the command's name."""
    return {_name_of(file): file for file in markdown_under(project, COMMANDS_FOLDER)}


def split_line(line: str) -> tuple[str, str] | None:
    """The name and the arguments, if a typed line has the form of a command."""
    found = re.fullmatch(r"/(\S+)\s*(.*)", line.strip(), re.DOTALL)
    return (found[1], found[2]) if found else None


def command_in(file: InstructionFile) -> Command:
    source, body = split_frontmatter(file.text, file.name, _KEYS)
    settings = settings_in(source)
    if not (template := body.strip()):
        raise ConfigError(f"{file.name}:1: this command has no prompt. Write it below the ---")
    names = settings.get("arguments") or []
    names = re.findall(r"[^\s,]+", names) if isinstance(names, str) else names
    warnings = unused_in(source, file.text, _USED)
    if not (isinstance(names, list) and all(isinstance(each, str) and each for each in names)):
        names = []
        warnings.append(f"{source.at('arguments')}: arguments: should be a list of names.")
    about = str(settings.get("description") or template.partition("\n")[0].lstrip("#"))
    hint = str(settings.get("argument-hint") or "")
    return Command(_name_of(file.name), " ".join(about.split()), hint, template, names, warnings)


def _name_of(file: str) -> str:
    return file.removeprefix(f"{COMMANDS_FOLDER}/")[: -len(".md")].replace("/", ":")


def _words(arguments: str) -> list[str]:
    """Quotes group words. A backslash stays, since it may be part of a Windows path."""
    lexer = shlex.shlex(arguments, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError:  # A lone apostrophe does not open a quotation.
        return arguments.split()
