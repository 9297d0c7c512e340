"""Rules by which the terminal answers approvals, after its user has said "always allow this".

They have the syntax of the policy's `allow` rules, but are no part of the policy, where an `allow`
also lifts the guard against untrusted text. They answer only a tool's own default question.
"""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from covey.guard.commands import Command, permits, plain_commands
from covey.guard.rules import Rule
from covey.journal.sqlite.files import make_private_folder
from covey.runtime.asked_calls import TEXT_ARGUMENTS, AskedCall
from covey.types.errors import ConfigError
from covey.types.secrets import holds_mask

logger = logging.getLogger("covey")

FILE = Path(".covey/always-allow")
"""No tool or sandboxed command can read or change `.covey`."""
_HEADING = "# Calls that the terminal approves without asking, one rule to a line."
# These are allowed with any arguments. Any other command is allowed only word for word, since an
# argument may change what it does, as in `git push --force`, `uv run sh` and `rm -r .`.
_SUBCOMMANDS = {
    "git": ("add", "commit", "diff", "log", "show", "status"),
    "cargo": ("build", "check", "clippy", "fmt", "test"),
    "go": ("build", "fmt", "test", "vet"),
    "dotnet": ("build", "test"),
    "ruff": ("check", "format"),
    **dict.fromkeys(("npm", "pnpm", "yarn"), ("test",)),
}


class AlwaysAllowed:
    def __init__(self, project: Path) -> None:
        self._file = project / FILE
        self._session_rules: list[Rule] = []
        self._warn = cache(partial(logger.warning, "%s"))

    def matching(self, call: AskedCall) -> list[Rule]:
        """The rules that together allow the call. Empty if a person has to answer."""
        if not call.is_asked_by_default:
            return []
        return _matching([*self._session_rules, *self._project_rules()], call)

    def add_for_session(self, rules: Sequence[Rule]) -> None:
        self._session_rules += rules

    def add_for_project(self, rules: Sequence[Rule]) -> None:
        """Only appends, so the user's comments stay."""
        try:
            make_private_folder(self._file.parent)
            with open(self._file, "a+b", opener=partial(os.open, mode=0o600)) as file:
                file.seek(0)
                present = file.read()
                start = "\n" * (not present.endswith(b"\n")) if present else f"{_HEADING}\n"
                known = present.decode(errors="replace").split("\n")
                added = "".join(f"{rule.text}\n" for rule in rules if rule.text not in known)
                file.write((start + added).encode())
        except OSError as error:
            raise ConfigError(f"{FILE}: cannot be written: {error.strerror}.") from None

    def _project_rules(self) -> list[Rule]:
        """Read for each call, so that deleting a line takes effect at once."""
        try:
            lines = self._file.read_text("utf-8-sig", errors="replace").split("\n")
        except FileNotFoundError:
            return []
        except OSError as error:
            self._warn(f"{FILE}: cannot be read, so it allows nothing: {error.strerror}.")
            return []
        rules = []
        for number, line in enumerate(map(str.strip, lines), 1):
            try:
                if line and not line.startswith("#"):
                    rules.append(Rule.parse("allow", line))
            except ValueError as error:
                self._warn(f"{FILE}:{number}: this line is ignored: {error}")
        return rules


def rules_for(call: AskedCall) -> list[Rule]:
    """The narrow rules to offer for a call. Empty if there are none."""
    texts = [*dict.fromkeys(_rule_texts(call))] if call.is_asked_by_default else []
    try:
        rules = [Rule.parse("allow", text) for text in texts]
    except ValueError:
        return []
    return rules if all(map(str.isprintable, texts)) and _matching(rules, call) else []


def _rule_texts(call: AskedCall) -> list[str]:
    tool = call.approval.tool or ""
    if call.place:
        folder = _literal(call.place.relative.rpartition("/")[0])
        return [f"write({folder}/**)" if folder else "write(*)"]
    if tool == "shell":
        return [f"shell({_pattern(each)})" for each in _commands(call)]
    # A rule without a pattern must not reach the built-in tools, whose names match in any case.
    is_other_tool = tool.casefold() not in (*TEXT_ARGUMENTS, "shell")
    return [tool] if is_other_tool and re.fullmatch(r"[\w.-]+", tool) else []


def _pattern(command: Command) -> str:
    words = [word.text for word in command]
    if words[1:] and words[1] in _SUBCOMMANDS.get(words[0], ()):
        return f"{words[0]} {words[1]} *"
    return shlex.join(map(_literal, words))


def _literal(text: str) -> str:
    """A pattern for exactly this text, in a path and in a command's word."""
    return re.sub(r"[*?\[{]", r"[\g<0>]", text)


def _commands(call: AskedCall) -> list[Command]:
    """Empty if the line has a substitution, a redirection or anything else but words."""
    line = call.approval.data.get("command")
    return (isinstance(line, str) and not holds_mask(line) and plain_commands(line)) or []


def _matching(rules: Sequence[Rule], call: AskedCall) -> list[Rule]:
    tool = call.approval.tool or ""
    rules = [rule for rule in rules if rule.covers(tool)]
    if whole := [rule for rule in rules if rule.pattern is None]:
        return whole[:1]
    if call.place:
        is_known = not holds_mask(call.approval.data["path"])
        return [rule for rule in rules if is_known and call.place.is_under(rule)][:1]
    commands = _commands(call) if tool == "shell" else []
    used = [next((rule for rule in rules if permits(rule.words, e)), None) for e in commands]
    return [*dict.fromkeys(filter(None, used))] if all(used) else []
