"""Reads a shell line for ask and deny rules, and looks wherever a program's name could appear."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from covey.guard.commands import ASSIGNMENT, Command, Word
from covey.guard.shell_syntax import (
    PREFIX_KEYWORD,
    SUBSTITUTION,
    Script,
    SimpleCommand,
    UnknownSyntax,
    parse,
)

# How many words after `sudo`, `xargs` and the like are tried as the start of a command.
MAX_WRAPPED_WORDS = 32
MAX_NESTED_SHELLS = 4

_MAY_EXPAND = re.compile(r"[$*?]|\[.*\]|\{.*[,.].*\}")
_SHELLS = re.compile(r"(ba|da|z|k|fi)?sh")
_SOURCE = ("source", ".")
_INTERPRETERS = re.compile(r"python[\d.]*|node|deno|bun|ruby|perl|php|lua|pwsh|ssh|su")
# These run the program that follows their options.
_WRAPPERS = re.compile(
    rf"{_SHELLS.pattern}|busybox|builtin|command|coproc|doas|env|exec|flock|function|nice|nohup"
    r"|npx|setsid|stdbuf|strace|sudo|time|timeout|uvx?|xargs"
)
# These wrappers take a name or a file first.
_TAKE_AN_OPERAND = ("coproc", "flock", "function")
# These run their arguments as a new command line.
_EVALUATORS = ("eval", "parallel", "trap", "watch")
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
# A wrapper's duration, priority, placeholder or subcommand.
_BEFORE_A_PROGRAM = re.compile(r"[\d.]+[smhd]?|\{\}|run|tool")
_MAY_TAKE_A_VALUE = re.compile(r"[-+][a-z]+|--[a-z][a-z-]*")
_BREAK = re.compile(r"[;&|()`\n]")

Candidate = tuple[Command, Sequence[int]]
"""A command's words, and the positions among them at which a program may be named."""


def restricted_command(pattern: Sequence[str], line: str, *, literally: bool = False) -> str | None:
    """The command in `line` that may run the pattern's program with its other words, in order.

    With `literally`, a variable, a substitution or a wildcard stands only for itself.
    """
    program, *wanted = [each.casefold() for each in pattern or ["*"]]
    wanted = [each for each in wanted if each != "*"]
    for written, starts in possible_commands(line):
        words = [Word(each.text.casefold(), each.expands and not literally) for each in written]
        # The first matching start is enough: the words after it include those of later ones.
        start = next((at for at in starts if _may_run(words[at], program)), None)
        if start is not None:
            may_be_several_words = start == starts[0] and _is_computed(words[start])
            rest = iter(words[start + 1 :])
            if may_be_several_words or all(any(_may_be(w, each) for w in rest) for each in wanted):
                return " ".join(word.text for word in written)
    return None


def restricted_text(pattern: str, line: str) -> str | None:
    """The part of `line` that matches a pattern whose `*` stands for any text, pipes included."""
    glob = re.sub(r"[?\[]", r"[\g<0>]", _normalized(pattern))
    for text in _command_texts(line):
        if fnmatchcase(text, glob) or fnmatchcase(text, glob.removesuffix(" *")):
            return text
    return None


def possible_commands(line: str, depth: int = 0) -> Iterator[Candidate]:
    """The commands of `line`, and those of the text that it gives to a shell or an interpreter."""
    if depth > MAX_NESTED_SHELLS or (script := _parsed(line)) is None:
        yield from _in_any_text(line)
        return
    inputs = dict.fromkeys(text.rstrip("\n") for each in script.commands for text in each.inputs)
    feeds_shell = feeds_interpreter = False
    for command in script.commands:
        words, starts = command.words, list(_starts(command.words))
        yield words, starts
        for inner in _inner_lines(command, starts):
            yield from possible_commands(inner, depth + 1)
        names = {_name(words[at]): at for at in reversed(starts)}
        for at in (names[name] for name in _EVALUATORS if name in names):
            yield from _in_any_text(" ".join(word.text for word in words[at:]))
        if any(_INTERPRETERS.fullmatch(_name(word)) for word in words):
            yield from _in_source_code("\n".join(command.inputs))
        outputs = [
            word for word in words if word.text.endswith(SUBSTITUTION) or word.text in inputs
        ]
        reads_output = command.is_piped_to or any(word.redirects for word in outputs)
        feeds_shell |= reads_output and any(map(_SHELLS.fullmatch, names))
        if starts and not command.inputs:  # With no script, a shell reads its group's input.
            feeds_shell |= bool(inputs and _SHELLS.fullmatch(_name(words[starts[-1]])))
        if reads_output or outputs or command.inputs:
            feeds_shell |= not names.keys().isdisjoint(_SOURCE)
        if reads_output or outputs:
            feeds_interpreter |= any(map(_INTERPRETERS.fullmatch, names))
    # Any text in the line may be what reaches such a program.
    if feeds_shell:
        yield from _in_any_text(line)
    elif feeds_interpreter:
        yield from _in_source_code("\n".join(inputs))


def _command_texts(line: str) -> Iterator[str]:
    """The line, each of its pipelines and each command that it may run, all normalized."""
    commands = (
        " ".join(word.text for word in words[start:])
        for words, starts in possible_commands(line)
        for start in starts[:MAX_WRAPPED_WORDS]
    )
    return map(_normalized, chain([line], _pipelines(line), commands))


def _normalized(text: str) -> str:
    return re.sub(r" ?([|<>]+) ?", r"\1", " ".join(text.casefold().split()))


def _parsed(line: str) -> Script | None:
    try:
        return parse(line)
    except UnknownSyntax:
        return None


def _pipelines(line: str) -> list[str]:
    script = _parsed(line)
    # Where a shell reads a part of the line again, quotes and here-documents hold pipelines too.
    if script is None or any(
        _SHELLS.fullmatch(_name(word)) or word.text in _EVALUATORS
        for command in script.commands
        for word in command.words
    ):
        return [*re.split(r"&&|\|\||[;\n]", line), *(script.pipelines if script else ())]
    return script.pipelines


def _starts(words: Command) -> Iterator[int]:
    """The positions that may name a program. A word after a wrapper's option may or may not."""
    is_expected, wrapper, operands, previous = True, "", 0, ""
    for at, word in enumerate(words):
        if word.redirects:
            continue
        text, name = word.text.casefold(), _name(word)
        may_be_value, previous = _MAY_TAKE_A_VALUE.fullmatch(previous), text
        if wrapper == "find" and text in _FIND_ACTIONS:
            is_expected, previous = True, ""
        elif wrapper == "command" and text == "-v":  # It only looks the program up.
            return
        elif is_expected and not (
            _is_prefix_word(word) or (wrapper and text.startswith(("-", "+")))
        ):
            yield at
            if _WRAPPERS.fullmatch(name):
                wrapper = wrapper if wrapper == "find" else name
                operands = name in _TAKE_AN_OPERAND
            elif name == "find":
                is_expected, wrapper = False, name
            elif not wrapper:
                return
            elif not (may_be_value or word.expands or _BEFORE_A_PROGRAM.fullmatch(text)):
                is_expected, operands = bool(operands), 0


def _inner_lines(command: SimpleCommand, starts: Sequence[int]) -> Iterator[str]:
    """What a command gives a shell to run, as with `sh -c LINE` or `sh <<EOF`."""
    words = command.words
    if any(_SHELLS.fullmatch(_name(word)) for word in words):
        yield from command.inputs
    if starts and (_WRAPPERS.fullmatch(first := _name(words[starts[0]])) or first == "find"):
        for at in range(starts[0] + 1, len(words)):
            text, follows_option = words[at].text, words[at - 1].text.startswith("-")
            # A line that starts with an assignment is not among the starts.
            may_be_line = at in starts or (follows_option and ASSIGNMENT.match(text))
            if may_be_line and re.search(r"""[\s;&|<>`'"\\($]""", text):
                yield text


def _in_any_text(text: str) -> Iterator[Candidate]:
    """For text whose structure is not known. Without its quotes, any part may be a command."""
    bare = re.sub(r"""\\\n|['"\\]""", "", text.replace("$'", "$"))
    bare = re.sub(r"(\d*[<>]+)[&|]?[ \t]*", r" \1", bare).replace("`", "$`").replace("$(", "$;")
    for part in _BREAK.split(bare):
        words = [
            Word(each, bool(_MAY_EXPAND.search(each)), bool(re.match(r"\d*[<>]", each)))
            for each in part.split()
        ]
        first = next((at for at, word in enumerate(words) if not _is_prefix_word(word)), None)
        if first is not None:
            name = _name(words[first])
            wraps = _WRAPPERS.fullmatch(name) or name in (*_EVALUATORS, "find")
            yield words, range(first, len(words) if wraps else first + 1)


def _in_source_code(text: str) -> Iterator[Candidate]:
    """Source code may contain a command, but its `*` and `$` are not shell expansions."""
    for words, starts in _in_any_text(text):
        yield [Word(word.text) for word in words], starts


def _is_prefix_word(word: Word) -> bool:
    return bool(
        word.redirects or PREFIX_KEYWORD.fullmatch(word.text) or ASSIGNMENT.match(word.text)
    )


def _program(name: str) -> str:
    return name.rpartition("/")[2]


def _name(word: Word) -> str:
    return "" if word.redirects else _program(word.text).casefold()


def _may_run(word: Word, program: str) -> bool:
    if word.expands and (SUBSTITUTION in word.text or "${" in word.text.rpartition("}/")[2]):
        return True
    return _may_be(Word(_program(word.text), word.expands), _program(program))


def _may_be(word: Word, pattern: str) -> bool:
    """A computed word could be anything, and a glob could be anything that it matches."""
    if _is_computed(word) or (word.expands and fnmatchcase(pattern, word.text)):
        return True
    return fnmatchcase(word.text, pattern)


def _is_computed(word: Word) -> bool:
    return word.expands and ("$" in word.text or "{" in word.text)
