"""Splits a shell line into its commands, and tells them from quoted text, comments and patterns."""

import re
from dataclasses import dataclass, field

from covey.guard.commands import Word

SUBSTITUTION = "$(...)"
"""The placeholder for a command substitution in a word. The inner command is listed separately."""

PREFIX_KEYWORD = re.compile(r"!|\{|if|then|else|elif|while|until|do")

_BLANK = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
# `((a << b))` is not parsed, since it looks like a here-document but is not one.
_OPERATOR = re.compile(r";;&?|;&|&&|\|\||\|&|[;&|)\n]|\((?!\(.*<<)")
_HEREDOC = re.compile(r"""\d*<<(-?)[ \t]*(?:(['"])([^'"\\\n]+)\2|(\\?)([\w.-]+))(?![^\s;&|()<>])""")
_REDIRECTION = re.compile(r"(\d*(?:<<<|>>|<>|[<>](?![<(])))[&|]?[ \t]*")
_BARE = re.compile(r"""[^ \t\n'"\\$`;|&<>()]+""")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_ARITHMETIC = re.compile(r"""\$\(\((?:[^()`'"\\]|(?<!\$)\([^()`'"\\]*\))*\)\)""")
_VARIABLE = re.compile(r"""\$(?:\w+|[@*#?$!-]|'[^'\\]*(?:\\[^'][^'\\]*)*')""")
# The usual way to pass a commit message. In double quotes, its value is the text itself.
_LITERAL_OUTPUT = re.compile(
    r"""\$\(\s*cat[ \t]*<<[ \t]*(['"])(\w+)\1[ \t]*\n((?:(?!\2).*\n)*)\2\n\s*\)"""
)
_PATTERN = re.compile(r"[*?]|\[.*\]|\{.*[,.].*\}")


class UnknownSyntax(ValueError):
    """The line is not valid, or uses syntax that this module does not read."""


@dataclass(slots=True)
class SimpleCommand:
    words: list[Word] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """The command's here-documents and here-strings."""
    is_piped_to: bool = False

    @property
    def texts(self) -> list[str]:
        """The first few words, without prefix keywords such as `then`."""
        return [word.text for word in self.words[:8] if not PREFIX_KEYWORD.fullmatch(word.text)]


@dataclass(slots=True)
class Script:
    commands: list[SimpleCommand] = field(default_factory=list)
    """Includes the commands inside substitutions."""
    pipelines: list[str] = field(default_factory=list)
    """The source text of each pipeline."""


_Heredocs = list[tuple[SimpleCommand, re.Match[str]]]
"""Pending here-documents, which start on the next line, each with its command and `<<NAME`."""


def parse(line: str) -> Script:
    """Raises `UnknownSyntax`."""
    script = Script()
    try:
        _Parser(line, script).commands()
    except RecursionError:
        raise UnknownSyntax from None
    return script


class _Parser:
    def __init__(self, text: str, script: Script) -> None:
        self._text, self._at, self._script = text, 0, script

    def commands(self, *, is_nested: bool = False) -> None:
        """Read to the end of the text, or if nested, past the closing parenthesis."""
        command, start, depth, in_pattern = SimpleCommand(), self._at, 0, False
        heredocs: _Heredocs = []
        while True:
            while self._take(_BLANK):
                pass
            end, found = self._at, self._take(_OPERATOR)
            if not found and self._at < len(self._text):
                self._argument(command, heredocs)
                if command.texts[:3:2] == ["case", "in"]:
                    command, in_pattern = SimpleCommand(), True
                elif command.texts == ["esac"]:
                    in_pattern = False
                continue
            operator = found[0] if found else ""
            if operator in ("&&", "||") and _is_open_test(command):
                continue
            if command.words and not in_pattern:
                self._script.commands.append(command)
            is_pipe = operator in ("|", "|&") or (command.is_piped_to and not command.words)
            command = SimpleCommand(is_piped_to=is_pipe)
            if not is_pipe:
                self._script.pipelines.append(self._text[start:end])
                start = self._at
            if operator == "\n":
                self._read_heredocs(heredocs)
                start = start if is_pipe else self._at
            elif in_pattern and operator:
                in_pattern = operator != ")"
            elif operator in (";;", ";;&", ";&"):
                in_pattern = True
            else:
                depth += (operator == "(") - (operator == ")")
                if depth < 0 or not operator:
                    if heredocs or in_pattern or depth != -is_nested:
                        raise UnknownSyntax
                    return

    def _argument(self, command: SimpleCommand, heredocs: _Heredocs) -> None:
        if heredoc := self._take(_HEREDOC):
            heredocs.append((command, heredoc))
        elif redirection := self._take(_REDIRECTION):
            target = self._word().text
            command.words.append(Word(redirection[1] + target, redirects=True))
            command.inputs += [target] if redirection[1].endswith("<<<") else []
        else:
            command.words.append(self._word())

    def _word(self) -> Word:
        start, text, bare, is_computed = self._at, "", "", False
        while True:
            if found := self._take(_BARE):
                text, bare = text + found[0], bare + found[0]
            elif found := self._take(_SINGLE_QUOTED):
                text += found[1]
            elif self._skip('"') or self._skip('$"'):
                inner = self._quoted('"')
                text, is_computed = text + inner.text, is_computed or inner.expands
            elif self._skip("\\"):
                text += self._next().strip("\n")
            elif self._skip("<(") or self._skip(">("):
                self.commands(is_nested=True)
                text, is_computed = text + SUBSTITUTION, True
            elif text.endswith("=") and self._skip("("):
                self._array()
            elif expansion := self._expansion():
                text, is_computed = text + expansion, True
            elif not self._text.startswith("$'", self._at) and self._skip("$"):
                text += "$"
            elif self._at == start:
                raise UnknownSyntax
            else:
                return Word(text, is_computed or bool(_PATTERN.search(bare)))

    def _array(self) -> None:
        while not self._skip(")"):
            if not (self._take(_BLANK) or self._skip("\n")):
                self._word()

    def _quoted(self, closer: str) -> Word:
        """Text in which only `$`, backticks and backslashes are special. "" closes at the end."""
        text, is_computed = "", False
        while not (self._skip(closer) if closer else self._at == len(self._text)):
            if closer == "}" and self._skip('"'):
                text += self._quoted('"').text
            elif closer == "}" and self._text.startswith("'", self._at):
                raise UnknownSyntax  # Whether it quotes depends on the operator and the shell.
            elif literal := self._take(_LITERAL_OUTPUT):
                self._script.commands.append(SimpleCommand([Word("cat")], [literal[3]]))
                text += literal[3].rstrip("\n")
            elif self._skip("\\"):
                escaped = self._next()
                text += escaped.strip("\n") if escaped in '$`"\\\n' else f"\\{escaped}"
            elif not self._text.startswith("$'", self._at) and (expansion := self._expansion()):
                text, is_computed = text + expansion, True
            else:
                text += self._next()
        return Word(text, is_computed)

    def _expansion(self) -> str | None:
        if found := self._take(_VARIABLE) or self._take(_ARITHMETIC):
            return found[0]
        if self._text.startswith(("$((", "$["), self._at):
            raise UnknownSyntax
        if self._skip("${"):
            return f"${{{self._quoted('}').text}}}"
        if self._skip("$("):
            self.commands(is_nested=True)
        elif found := self._take(_BACKTICKS):
            _Parser(re.sub(r"\\([$`\\])", r"\1", found[1]), self._script).commands()
        else:
            return None
        return SUBSTITUTION

    def _read_heredocs(self, heredocs: _Heredocs) -> None:
        while heredocs:
            command, opening = heredocs.pop(0)
            dash, quote, quoted_name, backslash, name = opening.groups()
            last_line = "\t*" * bool(dash) + re.escape(quoted_name or name)
            if not (found := self._take(re.compile(rf"(?ms)(.*?)^{last_line}$\n?"))):
                raise UnknownSyntax
            is_literal = quote or backslash
            body = found[1] if is_literal else _Parser(found[1], self._script)._quoted("").text
            command.inputs.append(body)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._at)
        self._at += len(text) * is_next
        return is_next

    def _next(self) -> str:
        if self._at == len(self._text):
            raise UnknownSyntax
        self._at += 1
        return self._text[self._at - 1]


def _is_open_test(command: SimpleCommand) -> bool:
    return command.texts[:1] == ["[["] and all(word.text != "]]" for word in command.words)
