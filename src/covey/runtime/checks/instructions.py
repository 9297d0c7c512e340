"""What covey leaves out of a project's instructions, skills and commands, for `covey check`."""

from contextlib import suppress

from covey.guard import instruction_files
from covey.guard.instruction_files import Reader
from covey.guard.own_files import hook_files
from covey.project import instructions
from covey.project.problems import Diagnostic, diagnostics_of
from covey.project.skills import unused_in_skill
from covey.project.unused import subfolders, unused_files
from covey.runtime.services import RuntimeServices
from covey.tools import skill
from covey.types.errors import ConfigError


def instruction_warnings(services: RuntimeServices) -> list[Diagnostic]:
    source, warnings = services.project_instructions, list[str]()
    project = source.project
    folders = list(subfolders(project))
    nested = [name for folder in folders for name in instruction_files.in_folder(project, folder)]
    reader = Reader(project, source.file_filter(services.config.workspace).refusal, warnings.append)
    instructions.inspect(reader, [*instruction_files.at_top(project), *nested])
    for command in source.commands(warnings.append):
        warnings += command.warnings
    tool = services.registry.tools.get(skill.NAME)
    for each in tool.skills if isinstance(tool, skill.SkillTool) else ():
        with suppress(ConfigError):  # The file has changed since it was loaded.
            warnings += unused_in_skill(project / each.file, each.file)
    used = [file.path for file in reader.reached]
    used += hook_files(services.registry.guards.scripts, project)
    warnings += unused_files(project, folders, used)
    return [each for text in warnings for each in diagnostics_of(text, "warning")]
