"""Rewords the errors of parsers and of validation, so that they say how to fix the mistake."""

import json
import re

_FENCED = re.compile(r"\s*```")
_UNFENCE = "Remove the ``` lines around it."

_YAML_HINTS = {
    "mapping values are not allowed": "Put quotes around a value that holds a colon, "
    "and line up keys that belong together.",
    r"'\t'": "Indent with spaces, not tabs.",
    "alias": "Put quotes around a value that starts with *.",
    "cannot start any token": "Put quotes around a value that starts with it.",
    "expected ','": "Close the bracket.",
    "end of stream": "Close the quote.",
    "escape": "Use single quotes around a value that holds a backslash.",
    "duplicate key": "Remove one.",
    "another document": "Remove the --- line, and keep one document in a file.",
    "for the tag": "Remove the tag, or put quotes around the value.",
    "finite": "Write null, or put quotes around it.",
    "special characters": "Remove it.",
}

_REWORDINGS = {
    "should be a valid list": "should be a list, such as [one, two]",
    "should be a valid string": "should be text. Put quotes around it.",
    "should be a valid integer": "should be a whole number, without quotes, commas or a unit",
    "should be a valid number": "should be a number such as 30 or 0.5, without quotes or a unit",
    "should be a valid decimal": "should be a number such as 2 or 0.50, without a currency",
    "Decimal input should be an integer, float, string or Decimal object": "should be a number",
    "should be a mapping of keys to values": "should be a mapping of keys to values, "
    "each written as `key: value`",
}


def reworded(message: str) -> str:
    return _REWORDINGS.get(message, message)


def yaml_mistake(error: Exception, text: str) -> tuple[int, str]:
    """The line, from 0, and what is wrong there."""
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
    line = mark.line if mark else text[: getattr(error, "position", 0)].count("\n")
    if "duplicate key" in problem:  # The rest of the sentence quotes values, which may be secret.
        problem = problem.partition(" with value")[0].removeprefix("found ")
    opened = getattr(error, "context_mark", None)
    if opened and re.search("end of stream|expected ','|expected ':'", problem):
        line = opened.line  # The parser notices an unclosed quote or bracket much later.
    if "\xa0" in "".join(text.split("\n")[max(0, line - 1) : line + 1]):
        return line, f"{problem}. Retype the no-break spaces on this line or the one above."
    if _FENCED.match(text):
        return line, f"{problem}. {_UNFENCE}"
    context = f"{getattr(error, 'context', '')} {problem}"
    hints = (hint for cause, hint in _YAML_HINTS.items() if cause in context)
    return line, f"{problem.removeprefix('but ')}. {next(hints, 'Check indentation and quotes.')}"


def json_mistake(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "it is empty. Write {} for no data."
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("}", "]"))):
        hint = "Remove the comma before the closing bracket."
    elif rest.startswith(("//", "/*", "#")):
        hint = "Remove the comment."
    elif _FENCED.match(error.doc):
        hint = _UNFENCE
    elif "escape" in error.msg:
        hint = "Write each backslash twice."
    elif error.msg == "Extra data":
        hint = "Keep one value, or put them all in a list."
    elif not rest:
        hint = "Close the bracket."
    else:
        hint = "Check the commas, and put straight double quotes around keys and text."
    return f"{error.msg.removesuffix(' at')} (column {error.colno}). {hint}"
