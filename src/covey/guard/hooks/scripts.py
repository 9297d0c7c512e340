"""Finds the scripts that a hook runs. They run outside the sandbox, so they are protected."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from covey.guard.hooks.hook import CommandHook
from covey.guard.sandbox.watch import is_placeholder

_PROJECT = re.compile(
    r"\$\{CLAUDE_PROJECT_DIR[^}]*\}|\$CLAUDE_PROJECT_DIR\b|\$\{PWD\}|\$PWD\b|\$\(pwd\)"
    r"|\$\(git rev-parse --show-toplevel[^)]*\)"
)
_RUNS_THE_NEXT_WORD = re.compile(
    r"(ba|da|z|k)?sh|source|exec|env|command|nohup|timeout|xargs|if|then|else|elif|do|!|\{"
    r"|python[\d.]*|node|deno|bun|bunx|npx|tsx|ts-node|ruby|perl|php|lua|pwsh|run|uvx"
)
_SCRIPT = re.compile(r".+\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php|lua|ps1|awk|jq|go)")
_BEFORE_A_PROGRAM = re.compile(r"-.*|\w+=.*|\d+s?", re.DOTALL)
# `node guard` runs guard.js, and an interpreter that is given a folder runs its entry point.
_IMPLIED_ENDINGS = (".js", "/index.js", "/__main__.py")
_PYTHON = re.compile(r"\b(python[\d.]*|py|pypy3?|uv|PYTHON)\b")
_MODULE = re.compile(r"(?:\s-[A-Za-z]*?m\s*|\s--module\s+|\b(?:import|from)\s+)(\w+)")
_SEARCHED = re.compile(r"(?:\bcd\s+|\bPYTHONPATH=|--directory[\s=]+)([^\s;&|]+)")
_SHELL_OPTION = re.compile(r"-[a-z]*c")
# Stands for the project's folder while a line is split, since its path may hold spaces or quotes.
_MARK = "\ue000"
# Protecting an installed program would not protect its packages, and would break their installer.
_INSTALLED = frozenset({"node_modules", ".venv", "venv"})
_SEPARATORS = ";&|()\n"


def scripts_of(hook: CommandHook, project: Path) -> list[Path]:
    """The scripts in the hook's command line. A missing script counts: it could be created."""
    words = [hook.command, *hook.args] if hook.args is not None else _words(hook.command)
    found, folder, previous = [], project, ""
    for word, is_program in _roles([_PROJECT.sub(_MARK, word) for word in words]):
        follows_cd, previous = previous == "cd", word
        if re.search(r"[$`*?\n\0]", word):
            continue
        written = os.path.expanduser(word).replace(_MARK, str(project))  # noqa: PTH111
        path = Path(os.path.normpath(folder / written))
        if follows_cd:
            folder = path
        elif _is_script(word, path, is_program=is_program) and _INSTALLED.isdisjoint(
            Path(word).parts
        ):
            found.append(path)
        if is_program and word not in ("", ".") and not follows_cd:
            implied = (Path(f"{path}{ending}") for ending in _IMPLIED_ENDINGS)
            found += filter(os.path.isfile, implied)
    return found


def modules_of(hook: CommandHook, project: Path) -> list[Path]:
    """The project's packages and modules that a hook names, as in `python -m scripts.guard`."""
    line = _PROJECT.sub(".", " ".join([hook.command, *(hook.args or ())]))
    line = re.sub("[\"']", "", line)
    if not _PYTHON.search(line):
        return []
    named = (part for each in _SEARCHED.findall(line) for part in each.split(os.pathsep))
    folders = [project, *(Path(os.path.normpath(project / each)) for each in named)]
    found = []
    for name in _MODULE.findall(line):
        for folder in dict.fromkeys([*folders, project / "src"]):
            module, package = folder / f"{name}.py", folder / name
            is_package = os.path.isdir(package) and any(package.rglob("*.py"))  # noqa: PTH112
            if is_package:
                found.append(package)
            # A new module of that name would be imported in place of a folder with no __init__.py.
            if os.path.isfile(module) or (is_package and folder in folders):  # noqa: PTH113
                found.append(module)
    return found


def _is_script(word: str, path: Path, *, is_program: bool) -> bool:
    """Uses `os.path`, since `Path` raises for a word that is too long for a file's name."""
    has_suffix, is_file = bool(_SCRIPT.fullmatch(word)), os.path.isfile(path)  # noqa: PTH113
    if not is_program:
        return has_suffix and is_file
    is_folder = os.path.isdir(path) and not is_placeholder(path)  # noqa: PTH112
    return (has_suffix or is_file or "/" in word) and not is_folder


def _roles(words: list[str]) -> Iterator[tuple[str, bool]]:
    """Each word, and whether it stands where a program or a script would."""
    is_program, previous = True, ""
    for word in words:
        if word and not word.strip(_SEPARATORS):
            is_program = True
        elif is_program and _SHELL_OPTION.fullmatch(previous):
            yield from _roles(_words(word))
            is_program = False
        elif is_program and _BEFORE_A_PROGRAM.fullmatch(word):
            yield word.partition("=")[2], False
        else:
            yield word, is_program
            is_source = word == "." and is_program
            is_program = is_source or bool(_RUNS_THE_NEXT_WORD.fullmatch(word.rpartition("/")[2]))
        previous = word


def _words(line: str) -> list[str]:
    line = re.sub(r"(?m)^[ \t]*#.*", "", _PROJECT.sub(_MARK, line).replace("\\\n", " "))
    lexer = shlex.shlex(line, posix=True, punctuation_chars=f"{_SEPARATORS}<>")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words = []
    with contextlib.suppress(ValueError):  # An open quote. Keep the words before it.
        for word in lexer:
            words.append(word)
    return words
