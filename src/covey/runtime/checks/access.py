"""What `covey check` finds wrong with guarded tools, judges, APS chains, boards and routes."""

import inspect
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from covey.agents.model import ModelAgent
from covey.execution.tool import Tool
from covey.guard.grants.aps import LOCAL
from covey.guard.grants.guardian import HEURISTIC, PERSON, REQUEST_ACCESS
from covey.project.problems import Diagnostic, Severity, diagnostics_of
from covey.project.source import Source
from covey.runtime.checks.context import CheckContext
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError, unknown


async def chain_mistakes(services: RuntimeServices, settings: Source) -> list[Diagnostic]:
    if "aps" in settings.lost:
        return []
    aps = services.config.settings.guardian.aps
    # Any other verifier may simply be unreachable from this machine.
    severity: Severity = "error" if aps.verify == LOCAL else "warning"
    found: list[Diagnostic] = []
    for agent in aps.chains:
        try:
            await services.trust.configured(agent)
        except ConfigError as error:
            where = settings.at("guardian", "aps", "chains", agent)
            found += diagnostics_of(
                f"{where}: the chain of {agent} was rejected, and grants no access: {error}",
                severity,
            )
    return found


def judge_mistakes(services: RuntimeServices, settings: Source) -> Iterator[Diagnostic]:
    guardian, registry = services.config.settings.guardian, services.registry
    known = {HEURISTIC, PERSON, *registry.agents}
    broken = {name for problem in registry.problems for name in problem.names}
    own = [(("resources", name), each.judge) for name, each in guardian.resources.items()]
    for place, judge in [((), guardian.judge), *own]:
        if judge is not None and judge not in known | broken:
            where = settings.at("guardian", *place, "judge")
            yield from diagnostics_of(f"{where}: {unknown('judge', judge, known)}")


def board_mistakes(services: RuntimeServices, settings: Source) -> Iterator[Diagnostic]:
    """A misspelt name locks an agent out. Only a warning, since code may create that agent."""
    for name, board in services.config.settings.blackboards.items():
        for key in ("access", "priorities"):
            for agent in getattr(board, key) or ():
                if "*" not in agent and services.registry.find(agent) is None:
                    where = settings.at("blackboards", name, key, agent)
                    yield from diagnostics_of(
                        f"{where}: {services.registry.unknown_agent(agent)}", "warning"
                    )


def route_mistakes(services: RuntimeServices, settings: Source) -> Iterator[Diagnostic]:
    router = services.registry.router
    routes = [(("routes", pattern), adapter) for pattern, adapter in router.routes.items()]
    for place, adapter in [*routes, (("default_adapter",), router.default)]:
        try:
            if adapter is not None:
                services.registry.adapters.require(adapter)
        except ConfigError as error:
            yield from diagnostics_of(f"{settings.at(*place)}: {error}")


def declaration_mistakes(
    services: RuntimeServices, tools: Iterable[Tool], lost: Collection[str]
) -> Iterator[Diagnostic]:
    """`lost` holds the words in the parts of the settings that could not be read."""
    resources = services.config.settings.guardian.resources
    for tool in tools:
        name, _, scope = (tool.resource or "").partition(":")
        if not name or name in lost:
            continue
        if name not in resources:
            problem = f"{unknown('resource', name, resources)} See guardian.resources."
        elif scope and (scopes := resources[name].scopes) and scope not in scopes:
            problem = f"{unknown('scope', scope, scopes)} See guardian.resources.{name}.scopes."
        else:
            continue
        file, line = _source_line_of(tool, services.config.folder)
        yield Diagnostic(file, line, "error", f'tool "{tool.name}": {problem}')


def grant_mistakes(
    services: RuntimeServices, context: CheckContext, agent: ModelAgent, remote: list[str]
) -> Iterator[Diagnostic]:
    """Warn if the agent has a guarded tool but cannot request a grant. `remote` is MCP tools."""
    guardian = services.config.settings.guardian
    declared = dict.fromkeys(remote) | {n: t.resource for n, t in services.registry.tools.items()}
    held = {tool.name: tool.resource for tool in agent.toolset.wanted if isinstance(tool, Tool)}
    for wanted in (each for each in agent.toolset.wanted if isinstance(each, str)):
        patterns = (wanted, f"{wanted}.*") if wanted in services.mcp.names else (wanted,)
        held |= {n: r for n, r in declared.items() if any(fnmatchcase(n, p) for p in patterns)}
    if REQUEST_ACCESS in held:
        return
    for name, resource in held.items():
        needs = [each for each, _ in guardian.needs(name, resource) if each in guardian.resources]
        if needs:
            message = (
                f'"{name}" needs a grant for {needs[0]}, which this agent cannot ask for. '
                f"Add {REQUEST_ACCESS} to its tools."
            )
            yield context.mistake(name, message, ["tools"], "warning")
            return


def _source_line_of(tool: Tool, folder: Path) -> tuple[str | None, int | None]:
    code = getattr(inspect.unwrap(getattr(tool, "function", tool.invoke)), "__code__", None)
    if code is None or not (file := Path(code.co_filename)).is_relative_to(folder):
        return None, None
    return file.relative_to(folder).as_posix(), code.co_firstlineno
