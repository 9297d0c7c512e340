"""Finds the scripts that a hook runs. They run outside the sandbox, so they are protected."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from covey.guard.hooks.hook import CommandHook

_PROJECT = re.compile(
    r"\$\{CLAUDE_PROJECT_DIR[^}]*\}|\$CLAUDE_PROJECT_DIR\b|\$\{PWD\}|\$PWD\b|\$\(pwd\)"
    r"|\$\(git rev-parse --show-toplevel[^)]*\)"
)
_RUNS_THE_NEXT_WORD = re.compile(
    r"(ba|da|z|k)?sh|source|\.|exec|env|command|nohup|timeout|xargs|if|then|else|elif|do|!|\{"
    r"|python[\d.]*|node|deno|bun|bunx|npx|tsx|ts-node|ruby|perl|php|lua|pwsh|run|uvx"
)
_SCRIPT = re.compile(r".+\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php|lua|ps1|awk|jq|go)")
_BEFORE_A_PROGRAM = re.compile(r"-.*|\w+=.*|\d+s?", re.DOTALL)
_SHELL_OPTION = re.compile(r"-[a-z]*c")
_SEPARATORS = ";&|()\n"


def scripts_of(hook: CommandHook, project: Path) -> list[Path]:
    """As far as its command line shows. One that is missing counts, since it could be created."""
    words = [hook.command, *hook.args] if hook.args is not None else _words(hook.command)
    found = []
    for word, is_program in _roles([_PROJECT.sub(".", word) for word in words]):
        if re.search(r"[$`*?\n\0]", word):
            continue
        path = Path(os.path.normpath(project / os.path.expanduser(word)))  # noqa: PTH111
        is_script = bool(_SCRIPT.fullmatch(word))
        is_file = os.path.isfile(path)  # noqa: PTH113 (A word may be too long for a file's name.)
        is_run = is_program and (is_script or is_file or "/" in word) and not os.path.isdir(path)  # noqa: PTH112
        if is_run or (is_script and is_file):
            found.append(path)
    return found


def _roles(words: list[str]) -> Iterator[tuple[str, bool]]:
    """Each word, and whether it stands where a program or a script would."""
    is_program, previous = True, ""
    for word in words:
        if word and not word.strip(_SEPARATORS):
            is_program = True
        elif is_program and _SHELL_OPTION.fullmatch(previous):
            yield from _roles(_words(word))
            is_program = False
        elif not (is_program and _BEFORE_A_PROGRAM.fullmatch(word)):
            yield word, is_program
            is_program = bool(_RUNS_THE_NEXT_WORD.fullmatch(word.rpartition("/")[2]))
            is_program = is_program and (word != "." or not previous.isalnum())
        previous = word


def _words(line: str) -> list[str]:
    line = re.sub(r"(?m)^[ \t]*#.*", "", _PROJECT.sub(".", line).replace("\\\n", " "))
    lexer = shlex.shlex(line, posix=True, punctuation_chars=f"{_SEPARATORS}<>")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words = []
    with contextlib.suppress(ValueError):  # An open quote. Keep the words before it.
        for word in lexer:
            words.append(word)
    return words
