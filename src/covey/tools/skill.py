"""`skill`: instructions that a model loads when it needs them."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from covey.execution.context import Context, frame_of
from covey.execution.threads import invoke
from covey.execution.tool import Tool
from covey.guard.bounds import workspace_of
from covey.guard.decisions import Refusal
from covey.guard.workspace import Workspace
from covey.tools.function import function_tool
from covey.tools.textfile import as_tool_errors, open_text
from covey.types.errors import ToolError, unknown
from covey.types.limits import MB
from covey.types.text import SAVE_AS_UTF8
from covey.types.values import clip

NAME = "skill"
MAX_FILE_BYTES = 4 * MB


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    instructions: str
    folder: Path
    file: str
    """The path of its `SKILL.md`, from the project's top."""
    by_name_only: bool = False
    """If true, only the exact name selects this skill, never a glob."""

    def is_meant_by(self, wanted: str) -> bool:
        return wanted in (self.name, self.folder.name) or (
            not self.by_name_only and fnmatchcase(self.name, wanted)
        )

    def text_in(self, workspace: Workspace) -> str:
        """Paths are relative to the workspace where they can be, as the tools' paths are."""
        root, text = workspace.root, self.instructions
        for name, path in (("SKILL", self.folder), ("PROJECT", workspace.project or root)):
            shown = path.relative_to(root) if path.is_relative_to(root) else path
            text = text.replace(f"${{CLAUDE_{name}_DIR}}", shown.as_posix())
        if not self.folder.is_relative_to(root):
            return text
        return f"{text}\n\n[This skill's folder is {self.folder.relative_to(root).as_posix()}.]"


@dataclass(frozen=True, eq=False, kw_only=True)
class SkillTool(Tool):
    """The tool with all skills, for listings. `among` makes the version that an agent gets."""

    skills: Sequence[Skill]

    def among(self, wanted: Collection[str]) -> "SkillTool":
        return skill_tool([each for each in self.skills if any(map(each.is_meant_by, wanted))])


def skill_tool(skills: Sequence[Skill]) -> SkillTool:
    known = {each.name: each for each in skills}

    async def skill(name: str, ctx: Context, file: str = "") -> str:
        """Load a skill's instructions. Do so before you start on a task that it describes.

        Args:
            name: The skill's name.
            file: To read a file that the instructions mention: its path in the skill's folder.
        """
        if name not in known:
            raise ToolError(unknown("skill", name, known), kind="arguments")
        workspace = workspace_of(ctx)
        if file:
            text: str = await invoke(partial(_read_file, known[name], file, workspace))
        else:
            text = known[name].text_in(workspace)
        source = frame_of(ctx).run.services.project_instructions
        own = known[name].file
        wanted = posixpath.join(posixpath.dirname(own), file) if file else own
        if problem := await source.problem_with(ctx, wanted):
            raise ToolError(problem)
        return text

    base = function_tool(skill, subject="name", read_only=True)
    listed = "\n".join(f"- {each.name}: {clip(each.description, 1024)}" for each in skills)
    settings = {field.name: getattr(base, field.name) for field in fields(Tool)}
    settings["description"] += f"\n\nSkills:\n{listed}"
    return SkillTool(**settings, skills=skills)


def _read_file(skill: Skill, name: str, workspace: Workspace) -> str:
    """Read a skill's file. If it lies inside the workspace, the policy's read rules apply."""
    try:
        path = Workspace(skill.folder).locate(name).path
    except Refusal as refusal:
        if refusal.rule != "workspace":
            raise
        raise Refusal(f"{name} is outside the folder of this skill.", "skill") from None
    if path.is_relative_to(workspace.root):
        place = workspace.locate(str(path))
        if rule := workspace.read_restriction(place):
            raise Refusal(f"the {rule} restricts {place.relative}.", rule.text)
    with as_tool_errors(name), open_text(path, name, advice=SAVE_AS_UTF8) as opened:
        text = opened.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise ToolError(f"{name} is over the limit of {MAX_FILE_BYTES // MB} MB for a skill file.")
    return text
