"""Help for a project's authors: what each key means, and how to fix a mistake."""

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

DESCRIPTIONS = {
    "agent": "The agent or workflow to run.",
    "agent_error": "What happens when a step fails, or its result is not accepted.",
    "agent_timeout": "What happens when a step times out.",
    "agents": "The steps: each a name, a mapping, or a workflow with a `pattern` of its own.",
    "aggregation": "How the confidences that several sources give one finding are combined.",
    "aggregator": "The step that runs last, with the results of the branches.",
    "allow": "Tool calls that need no approval.",
    "ask": "Tool calls that wait for a person.",
    "audit": "What `covey audit` shows.",
    "backoff": "How the delay between attempts grows.",
    "base_url": "The address of the server's API.",
    "args": "The command's arguments.",
    "behavior": "A preset of temperature and top_p, such as precise or creative.",
    "behaviors": "Your own presets of temperature and top_p, by name.",
    "branches": "What runs together, by name. The steps of one branch run in order.",
    "budget": "Caps on dollars and tokens, including all nested calls.",
    "concurrency": "How many calls run at a time.",
    "condition": "An expression such as credit.score > 650.",
    "conditions": "Conditions with names, which other conditions can use.",
    "confidence_threshold": "The lowest confidence that handoff_validation lets through.",
    "context_passing": "`accumulative`, or which earlier results each step receives.",
    "continue_on_error": "Continue with the parts that succeed.",
    "deny": "Tool calls that are refused.",
    "description": "The purpose, as shown in lists and to delegating models.",
    "env": "Variables for the command.",
    "escalation_path": "Who is asked, in order, when a failure is escalated.",
    "exclude": "The categories that the audit trail leaves out.",
    "fallback": "After a failure: fail, skip_agent, manual_review, escalate or an agent's name.",
    "fallback_if": "Fall back if this holds.",
    "fan_in": "How results are combined: a strategy, or a reducer as module:function.",
    "handoff_rules": "Conditions between two steps, under keys such as credit_to_income.",
    "handoff_validation": "Retry a result of low confidence, and fall back if it says FAILED.",
    "headers": "Sent with every request.",
    "include": "The categories that the audit trail shows.",
    "initial": "The step that runs before a route is chosen.",
    "initial_delay": "Seconds before the second attempt.",
    "input": "Replaces the workflow's input. Texts in it may hold ${expressions}.",
    "input_schema": "A JSON Schema that the input must fit.",
    "input_usd": "The price of a million tokens of input.",
    "isolation": "`worktree` gives each call its own copy of the files, merged at the end.",
    "items": "An expression that gives a list.",
    "journal": 'The path of a SQLite file, or ":memory:".',
    "lead": "The agent to which the supervisor delegates.",
    "limits": "Limits on turns, depth and time.",
    "log_level": "How much detail the audit trail shows.",
    "max_attempts": "The total number of attempts, including the first.",
    "max_delay": "The longest delay between attempts, in seconds.",
    "max_output": "The most tokens that one reply may have.",
    "max_rounds": "The maximum number of rounds.",
    "mcp_servers": "MCP servers, by name.",
    "members": "The agents to which the lead may delegate.",
    "merge_strategy": "How results are combined: a strategy, or a reducer as module:function.",
    "model": "`provider/model`, or a list of that model and its fallbacks.",
    "models": "Context windows and prices, by model.",
    "name": "The name that other parts of the project use.",
    "on_failure": "`undo` undoes the run after a failure here. By default, the run can resume.",
    "orchestration": "The workflows, by name.",
    "orchestration_error": "What happens when the workflow itself fails.",
    "output": "A JSON Schema that the result must fit, or a class as module:Class.",
    "output_usd": "The price of a million tokens of output.",
    "parallel": "Run the phase's steps together.",
    "pattern": "How the steps run. The default is sequential.",
    "phases": "The stages, in order.",
    "policy": "Rules for tools. Deny beats ask, which beats allow.",
    "proceed_if": "Fall back unless this holds.",
    "prompt": "Replaces the workflow's prompt. It may hold ${expressions}.",
    "providers": "Your own model providers, and changes to the built-in providers.",
    "receives": "What the step is given: earlier steps by name, `input` or `all`.",
    "reject_if": "If this holds at the end, the run is rejected and keeps its result.",
    "rescorer": "The step that scores each doubtful finding again.",
    "retry": "How a model call is retried after a transient failure.",
    "retry_policy": "How a failed step is retried.",
    "routing_rules": "The first route whose condition holds is taken.",
    "skip_if": "Skip the receiver if this holds.",
    "supervisor": "The agent that gets the task, and delegates to the leads.",
    "teams": "Each team's lead and members, by name.",
    "temperature": "How freely the model samples.",
    "thinking": "An effort, a number of tokens, or off.",
    "threshold": "The lowest confidence that is accepted.",
    "timeout": "The time limit, in seconds.",
    "tokens": "The most tokens, input and output together.",
    "tools": "Names or globs, as a list or with commas. Without this key, all tools.",
    "top_p": "The share of probability from which the model samples.",
    "type": "The transport. By default, inferred from command or url.",
    "url": "The address of a server that is running.",
    "usd": "The most that may be spent, in US dollars.",
    "weight": "The variant's share of the runs, relative to the other variants.",
}
"""The descriptions that editors show for fields without a docstring."""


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
