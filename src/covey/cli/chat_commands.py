"""The slash commands of `covey chat`: covey's own, and the project's."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from covey.agents.model import ModelAgent
from covey.cli.invocation import Invocation
from covey.cli.output import counted, note, print_diff, print_table, print_text, spending, whoami
from covey.cli.stdin import is_piped
from covey.cli.undo import print_effects
from covey.journal.listing import RunInfo
from covey.project.commands import command_files, split_line
from covey.reports import conversation
from covey.runtime.run_options import DEFAULT_MODEL
from covey.runtime.turns import chosen_model
from covey.types.errors import ConfigError, CoveyError, unknown
from covey.types.events import Terms
from covey.types.usage import NOTHING
from covey.types.values import clip

_NAME = re.compile(r"\w[\w:-]*")
_KEYS = """\
Enter sends a line. During a turn, the line steers it.
Alt-Enter, or \\ and then Enter, begins a new line.
Escape stops the turn, and undoes nothing.
Up and Ctrl-R find earlier lines, and Tab completes a command."""


@dataclass(frozen=True, slots=True)
class _BuiltIn:
    description: str
    run: Callable[..., None]
    argument_hint: str = ""


class ChatCommands:
    def __init__(self, invocation: Invocation, agent: str, options: dict[str, Any]) -> None:
        """`options` are those of each turn. `/model` changes them."""
        self._invocation, self._runtime = invocation, invocation.runtime
        self._services, self._agent, self._options = invocation.services, agent, options
        self._project = invocation.services.project_instructions
        self.has_exited = False
        self.undone: list[RunInfo] = []
        """The turns that were undone, until the model has been told."""
        exit = _BuiltIn("End the chat.", self._exit)
        self._built_in = {
            "help": _BuiltIn("List the commands and the keys.", self._help),
            "diff": _BuiltIn("Show the latest turn's changes to files.", self._diff),
            "undo": _BuiltIn("Undo the latest turn that can be undone.", self._undo),
            "cost": _BuiltIn("Show what this conversation has used.", self._cost),
            "model": _BuiltIn("Show or change the model.", self._model, "[NAME|default]"),
            "agents": _BuiltIn("List the project's agents.", self._agents),
            "exit": exit,
            "quit": exit,
        }

    def descriptions(self) -> dict[str, str]:
        return {name: about for name, (_, about) in self._listed().items()}

    def is_command(self, line: str) -> bool:
        """Also true for a misspelt command. A path such as `/etc/hosts` or `/tmp` is text."""
        if not (line.startswith("/") and (typed := split_line(line))):
            return False
        name = typed[0]
        if name in self._built_in or name in command_files(self._project.project):
            return True
        return bool(_NAME.fullmatch(name)) and not os.path.lexists(f"/{name}")

    def run(self, line: str) -> str | None:
        """Carry out a command. Returns the prompt that a project's command stands for."""
        name, argument = split_line(line) or ("", "")
        if built_in := self._built_in.get(name):
            if argument and not built_in.argument_hint:
                raise ConfigError(f"/{name} takes no arguments.")
            built_in.run(*filter(None, [argument]))
            return None
        if (prompt := self._invocation.wait(self._project.expand_command(line))) is None:
            problem = unknown("command", f"/{name}", (f"/{each}" for each in self._listed()))
            raise ConfigError(f"{problem} To send the line as a message, begin it with a space.")
        return prompt

    def _listed(self) -> dict[str, tuple[str, str]]:
        """Each command's argument hint and description. Built-ins hide project commands."""
        listed = {name: (e.argument_hint, e.description) for name, e in self._built_in.items()}
        for each in self._project.commands():
            listed.setdefault(each.name, (each.argument_hint, each.description))
        del listed["quit"]
        return listed

    def _turns(self) -> list[RunInfo]:
        """Newest first."""
        session, user = self._options["session"], self._options["user"]
        turns = self._invocation.wait(conversation.runs_of(self._services.store, session, user))
        return turns[::-1]

    def _exit(self) -> None:
        self.has_exited = True

    def _help(self) -> None:
        rows = [(f"/{name} {hint}", about) for name, (hint, about) in self._listed().items()]
        print_table(("COMMAND", "DOES"), rows)
        if self._invocation.editor:
            print_text(f"\n{_KEYS}")

    def _agents(self) -> None:
        found = self._invocation.quietly(self._runtime.agents())
        rows = [[each[key] or "" for key in ("name", "kind", "description")] for each in found]
        if rows:
            print_table(("NAME", "KIND", "DESCRIPTION"), rows)
        note(f"This chat is with {self._agent}." + " The project has no agents." * (not rows))

    def _cost(self) -> None:
        if not (turns := self._turns()):
            return note("This conversation has no turns yet.")
        total = spending(sum((each.usage for each in turns), NOTHING)) or "no tokens"
        latest = spending(turns[0].usage) or "no tokens"
        return print_text(f"Latest turn: {latest}\n{counted(len(turns), 'turn')}: {total}")

    def _model(self, name: str | None = None) -> None:
        services, agent = self._services, self._services.agent(self._agent)
        wanted = name or self._options["model"] or self._model_of_conversation()
        chosen = None if wanted == DEFAULT_MODEL else wanted
        own = agent.model if isinstance(agent, ModelAgent) else None
        terms = Terms(model=[*filter(None, [chosen])], default_model=services.default_model())
        if chosen and len(chosen.split()) > 1:
            raise ConfigError("/model takes one name, such as /model provider/model")
        first, *fallbacks = services.choose_models(own, terms)
        if name is not None:
            services.require(first)
            self._options["model"] = name
        if chosen:
            whose = "every agent"
        else:
            whose = self._agent if isinstance(agent, ModelAgent) else "agents that name no model"
        then = f" (then {', '.join(each.name for each in fallbacks)})" * bool(fallbacks)
        print_text(f"{first.name}{then}, for {whose}")

    def _model_of_conversation(self) -> str | None:
        session, user = self._options["session"], self._options["user"]
        names = self._invocation.wait(chosen_model(self._services.store, session, user))
        return next(iter(names), None)

    def _diff(self) -> None:
        for turn in self._turns():
            if diff := self._invocation.wait(self._runtime.diff(turn.run)):
                note(_describe(turn))
                return print_diff(diff)
        return note("No turn of this conversation has changed a file.")

    def _undo(self) -> None:
        invocation = self._invocation
        for turn in self._turns():
            plan = invocation.wait(self._runtime.undo(turn.run, dry_run=True))
            if any(each["status"] in ("planned", "in_doubt") for each in plan):
                break
        else:
            return note("No turn of this conversation has anything to undo.")
        note(_describe(turn))
        print_effects(plan)
        if is_piped() and not invocation.assumes_yes:
            raise ConfigError("/undo asks first, and a pipe cannot answer. Pass --yes.")
        if not (is_piped() or invocation.confirm("Undo this turn? [y]es or [n]o: ")):
            return note("Nothing was undone.")
        outcome = invocation.execute(self._runtime.undo(turn.run, by=whoami()), keep_tree=False)
        if outcome.status != "completed":
            invocation.explain(outcome)
            raise CoveyError(f"the undo, run {outcome.run}, is {outcome.status}.")
        self.undone.append(turn)
        return invocation.explain_undo(outcome.run)


def _describe(turn: RunInfo) -> str:
    return f"Run {turn.run}: {clip(turn.title, 60)}"
