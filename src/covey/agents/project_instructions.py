"""Gives a model its project's instructions, and records them so that a resume gives the same."""

from collections.abc import Sequence

from covey.agents import standing
from covey.agents.transcript import Transcript
from covey.execution.context import Context, frame_of
from covey.execution.requests import call_name, turn_name
from covey.guard.instruction_files import Audience
from covey.types.conversation import PATH_INSTRUCTIONS_NOTE, START_INSTRUCTIONS_NOTE
from covey.types.messages import ToolUse

_FILE_TOOLS = ("read", "write", "edit")


async def opening(ctx: Context, audience: Audience | None, skills: Sequence[str]) -> str:
    """What follows the agent's own instructions. A replay and a fork read today's files."""
    frame = frame_of(ctx)
    first_turn = frame.state.children.get(turn_name(1))
    has_begun = (
        first_turn and first_turn.status != "new" and not frame.run.state.started.forked_from
    )
    is_decided = has_begun or START_INSTRUCTIONS_NOTE in (frame.state.notes or ())
    if (audience or skills) and not is_decided:
        source = frame.run.services.project_instructions
        files = await source.at_start(ctx, audience) if audience else {}
        loaded = await source.skills(ctx, skills) if skills else {}
        if files or loaded:
            texts = {"files": [*map(list, files.items())], "skills": [*map(list, loaded.items())]}
            frame.note(START_INSTRUCTIONS_NOTE, frame.run.services.secrets.mask(texts))
    given = (frame.state.notes or {}).get(START_INSTRUCTIONS_NOTE, {"files": [], "skills": []})
    distinct = _without_copies(dict(given["files"]))
    parts = [f"The project's instructions, from {name}:\n\n{text}" for name, text in distinct]
    parts += [f'The skill "{name}":\n\n{text}' for name, text in given["skills"]]
    return "\n\n".join(parts)


class PathInstructions:
    """Adds the instructions for the files that the agent has just read or changed, each once."""

    def __init__(self, ctx: Context, transcript: Transcript, audience: Audience | None) -> None:
        self._ctx, self._frame = ctx, frame_of(ctx)
        self._transcript, self._audience = transcript, audience
        at_start = (self._frame.state.notes or {}).get(START_INSTRUCTIONS_NOTE, {})
        self._given = {name for name, _ in at_start.get("files", ())}

    async def add_after(self, turn: int, calls: Sequence[ToolUse]) -> None:
        frame, name = self._frame, f"{PATH_INSTRUCTIONS_NOTE}{turn}"
        # If the next turn is recorded and this note is not, then nothing applied at the time.
        is_decided = (
            name in (frame.state.notes or ()) or turn_name(turn + 1) in frame.state.children
        )
        if self._audience and not is_decided and (paths := self._touched(turn, calls)):
            services = frame.run.services
            found = await services.project_instructions.for_paths(
                self._ctx, self._audience, paths, self._given
            )
            unseen = {file: text for file, text in found.items() if file not in self._given}
            if unseen:
                frame.note(name, services.secrets.mask([*map(list, unseen.items())]))
        recorded = dict((frame.state.notes or {}).get(name, ()))
        self._given.update(recorded)
        for file, text in _without_copies(recorded):
            self._transcript.add_standing(standing.for_paths(file, text))

    def _touched(self, turn: int, calls: Sequence[ToolUse]) -> list[str]:
        """The paths as the tools got them, since a hook or a person may have changed them."""
        steps = [
            self._frame.state.children[call_name(turn, number, call.name)]
            for number, call in enumerate(calls, 1)
            if call.name in _FILE_TOOLS
        ]
        paths = [step.exact_input.get("path") for step in steps if step.status == "completed"]
        return [path for path in paths if isinstance(path, str)]


def _without_copies(files: dict[str, str]) -> list[tuple[str, str]]:
    """Drops identical files of one folder, such as CLAUDE.md and AGENTS.md."""
    names: dict[tuple[str, str], str] = {}
    for name, text in files.items():
        folder = "" if name.startswith((".claude/", ".github/")) else name.rpartition("/")[0]
        names.setdefault((folder, text), name)
    return [(name, text) for (_, text), name in names.items()]
