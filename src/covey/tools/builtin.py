"""The tools that every runtime has."""

from collections.abc import Collection, Mapping

from covey.execution.tool import Tool
from covey.guard.grants.guardian import GuardianSettings
from covey.tools.web.settings import WebSettings
from covey.types.messages import PROVIDER_CODE, PROVIDER_SEARCH
from covey.types.passages import READ_KNOWLEDGE, SEARCH_KNOWLEDGE

BUILTIN_NAMES = (
    *("read", "list", "grep", "glob", "write", "edit", "shell", "code_exec"),
    *("web_search", "web_fetch", "todowrite", "delegate", "request_access", "ask_user", "handoff"),
    *(PROVIDER_SEARCH, PROVIDER_CODE, SEARCH_KNOWLEDGE, READ_KNOWLEDGE),
    *(f"blackboard_{verb}" for verb in ("read", "list", "wait", "write", "delete", "commit")),
    *(f"memory_{verb}" for verb in ("put", "get", "search", "delete")),
)


def builtin_tools(
    guardian: GuardianSettings, web: WebSettings, boards: Collection[str], env: Mapping[str, str]
) -> dict[str, Tool]:
    # Imported here, since building their schemas is work that many runs never need.
    from covey.tools.access import access_tool
    from covey.tools.blackboard import blackboard_tools
    from covey.tools.conversation import ask_user
    from covey.tools.delegate import delegate
    from covey.tools.files import FILE_TOOLS
    from covey.tools.memory import MEMORY_TOOLS
    from covey.tools.programs import PROGRAM_TOOLS
    from covey.tools.provider import PROVIDER_TOOLS
    from covey.tools.search import SEARCH_TOOLS
    from covey.tools.todo import todowrite
    from covey.tools.web.fetch import fetch_tool
    from covey.tools.web.search import search_tool

    tools = [*FILE_TOOLS, *SEARCH_TOOLS, *PROGRAM_TOOLS, *PROVIDER_TOOLS, todowrite, delegate()]
    tools += [search_tool(web, env), fetch_tool(web, env), *blackboard_tools(boards), *MEMORY_TOOLS]
    tools.append(ask_user())
    if guardian.resources:
        tools.append(access_tool(guardian))
    return {tool.name: tool for tool in tools}
