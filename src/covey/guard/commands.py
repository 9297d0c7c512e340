"""Reads a shell command as far as rules need to.

The two readings err in opposite directions. A permission needs `plain_commands`, which gives up at
anything whose effect is not spelt out. A restriction uses `possible_commands`, which looks
everywhere that a program's name could stand.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain

# How far after `sudo`, `xargs` and the like a command's text is looked for.
MAX_WRAPPED_WORDS = 32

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
# After one of these comes another command, or a name whose value could be one.
_KEYWORDS = frozenset(
    ("!", "{", "[[", "case", "coproc", "for", "function", "if", "select", "time", "until", "while")
)
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=")
_LEADS_ON = re.compile(r"!|\{|if|then|else|elif|while|until|do|\d*[<>].*")
# These run a program that they are given somewhere among their arguments.
_WRAPPERS = re.compile(
    r"(ba|da|z|k|fi)?sh|busybox|builtin|command|coproc|doas|env|eval|exec|find|flock|function|nice"
    r"|nohup|npx|parallel|setsid|stdbuf|strace|sudo|time|timeout|trap|uvx?|watch|xargs"
)
_BREAK = re.compile(r"[;&|()`\n]")


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    expands: bool = False
    """The shell may put other words in its place, as it does for `*.py`."""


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
        name.expands or name.text in _KEYWORDS or _ASSIGNMENT.match(name.text) for name, *_ in found
    )
    return None if unusual or not found else found


def permits(wanted: Sequence[str], command: Command) -> bool:
    """Word for word. A `*` by itself at the end stands for any further words, or none."""
    if wanted and wanted[-1] == "*":
        wanted, command = wanted[:-1], command[: len(wanted) - 1]
    return len(wanted) == len(command) and all(
        fnmatchcase(word.text, each) and not word.expands
        for word, each in zip(command, wanted, strict=True)
    )


def restricts(pattern: Sequence[str], line: str) -> bool:
    """Whether `line` may run the pattern's program with its other words, in order."""
    program, *wanted = [each.casefold() for each in pattern or ["*"]]
    wanted = [each for each in wanted if each != "*"]
    for words, starts in possible_commands(line.casefold()):
        # What follows the first start that fits includes what follows any later one.
        start = next((at for at in starts if _may_run(words[at], program)), None)
        if start is not None:
            if start == starts[0] and _is_computed(words[start]):  # It may be several words.
                return True
            rest = iter(words[start + 1 :])
            if all(any(_may_be(word, each) for word in rest) for each in wanted):
                return True
    return False


def possible_commands(line: str) -> Iterator[tuple[Command, range]]:
    """Each command's words, and the positions among them at which a program may be named."""
    commands = plain_commands(line)
    if commands is None or any(_WRAPPERS.fullmatch(_program(name.text)) for name, *_ in commands):
        # Without its quotes, text that a shell would read a second time reads like the rest.
        bare = re.sub(r"""\\\n|['"\\]""", "", line.replace("$'", "$"))
        bare = re.sub(r"(\d*[<>]+)[&|]?[ \t]*", r" \1", bare).replace("`", "$`").replace("$(", "$;")
        commands = [
            [Word(text, bool(re.search(r"[$*?]|\[.*\]|\{.*[,.].*\}", text))) for text in words]
            for part in _BREAK.split(bare)
            if (words := part.split())
        ]
    for words in commands:
        leads = (_LEADS_ON.fullmatch(word.text) or _ASSIGNMENT.match(word.text) for word in words)
        first = next((at for at, leads_on in enumerate(leads) if not leads_on), None)
        if first is not None:
            wraps = _WRAPPERS.fullmatch(_program(words[first].text))
            yield words, range(first, len(words) if wraps else first + 1)


def command_texts(line: str) -> Iterator[str]:
    """The line, each of its pipelines and each command that it may run, all spelled alike."""
    pipelines = re.split(r"&&|\|\||[;\n]", line)
    commands = (
        " ".join(word.text for word in words[start:])
        for words, starts in possible_commands(line)
        for start in starts[:MAX_WRAPPED_WORDS]
    )
    for text in chain([line], pipelines, commands):
        yield re.sub(r" ?([|<>]+) ?", r"\1", " ".join(text.casefold().split()))


def words_of(pattern: str) -> list[str]:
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


def _program(name: str) -> str:
    return name.rpartition("/")[2]


def _may_run(word: Word, program: str) -> bool:
    return _may_be(Word(_program(word.text), word.expands), _program(program))


def _may_be(word: Word, pattern: str) -> bool:
    """A word that is computed could be anything, and a glob whatever it matches."""
    if _is_computed(word) or (word.expands and fnmatchcase(pattern, word.text)):
        return True
    return fnmatchcase(word.text, pattern)


def _is_computed(word: Word) -> bool:
    return word.expands and ("$" in word.text or "{" in word.text)
