"""Reads a shell line for allow rules, and gives up at anything whose effect is not literal.

Ask and deny rules err in the opposite direction, with `possible_commands.py`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

_SEPARATOR = r"&&|\|\||[;|\n]"
_TOKEN = re.compile(
    r"(?P<space>[ \t]+|\\\n(?=[ \t]))"
    # Of all redirections, only these touch no file.
    r"|(?<![^ \t])(?P<harmless>[12]?>&[12]|[12]?>[ \t]*/dev/null)(?![^ \t;|&\n])"
    rf"|(?P<separator>{_SEPARATOR})"
    r"""|(?P<word>(?:'[^']*'|"(?:[^"\\$`]|\\[^\n])*"|\\[^\n]|[^ \t\n'"\\$`;|&<>()#])+)"""
)
_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|(.)""", re.DOTALL)
_EXPANDS = "*?[{~"
# These are followed by another command, or by a name whose value could be a command.
_KEYWORDS = frozenset(
    ("!", "{", "[[", "case", "coproc", "for", "function", "if", "select", "time", "until", "while")
)
ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=")


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    expands: bool = False
    """The shell may replace the word with other words, as it does for `*.py`."""
    redirects: bool = False


Command = Sequence[Word]


def plain_commands(line: str) -> list[Command] | None:
    """The programs that `line` runs. None unless it is just words, joined by `; && || |`."""
    commands: list[list[Word]] = [[]]
    position = 0
    while position < len(line):
        if not (token := _TOKEN.match(line, position)):
            return None
        position = token.end()
        if token["separator"]:
            commands.append([])
        elif token["word"]:
            commands[-1].append(_word(token["word"]))
    found: list[Command] = [command for command in commands if command]
    unusual = any(
        name.expands or name.text in _KEYWORDS or ASSIGNMENT.match(name.text) for name, *_ in found
    )
    return None if unusual or not found else found


def permits(wanted: Sequence[str], command: Command) -> bool:
    """Match word for word. A final `*` by itself matches any further words, or none."""
    if wanted and wanted[-1] == "*":
        wanted, command = wanted[:-1], command[: len(wanted) - 1]
    return len(wanted) == len(command) and all(
        fnmatchcase(word.text, each) and not word.expands
        for word, each in zip(command, wanted, strict=True)
    )


def pattern_words(pattern: str) -> list[str]:
    """A rule's words. Raises `ValueError` unless it is one plain command."""
    # Claude Code writes `git diff:*`. A wildcard may stand for the program, hence the prefix.
    commands = plain_commands("x " + re.sub(r":\*$", " *", pattern))
    if commands is None or len(commands) > 1 or len(commands[0]) == 1:
        raise ValueError("should be one command's words, such as shell(git diff *)")
    return [word.text for word in commands[0][1:]]


def _word(written: str) -> Word:
    pieces = _PIECE.findall(written)
    text = "".join(
        single or re.sub(r'\\([$`"\\])', r"\1", double) or escaped or bare
        for single, double, escaped, bare in pieces
    )
    return Word(text, text != "[" and any(bare and bare in _EXPANDS for *_, bare in pieces))
