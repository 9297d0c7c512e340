"""What `covey doctor` looks at."""

import platform
import sqlite3
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from covey import __version__
from covey.execution.threads import invoke
from covey.guard.sandbox.sandbox import Sandbox
from covey.guard.sandbox.settings import GAPS
from covey.guard.workspace import Workspace
from covey.journal.listing import Selection
from covey.journal.reading import SignatureReport
from covey.models import NO_MODEL
from covey.project.engine import Temporal
from covey.runtime.checks.health import health
from covey.runtime.checks.project import Inspection, ServerTools, inspecting, list_server_tools
from covey.runtime.checks.variables import unset_variables
from covey.runtime.config import readable
from covey.runtime.remote.temporal import Scheduler
from covey.runtime.services import RuntimeServices
from covey.types.errors import CoveyError

MAX_PROBLEMS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Finding:
    subject: str
    state: Literal["ok", "absent", "problem"]
    detail: str


async def examine(folder: Path) -> list[Finding]:
    versions = f"{__version__}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    async with inspecting(folder, needs_keys=True) as inspection:
        found = await _environment_findings(inspection.services, inspection.servers, thorough=True)
        for name in inspection.services.config.settings.knowledge:
            found.append(await invoke(partial(_collection, inspection.services, name)))
        variables = _variables(inspection.services)
        return [Finding("covey", "ok", versions), *_project(inspection), *variables, *found]


async def served_findings(services: RuntimeServices) -> list[Finding]:
    """For a server's project as it is loaded now, with the warnings of `covey check` too."""
    servers, project = await list_server_tools(services), services.config.project
    found: list[Finding] = []
    if project and project.settings:
        inspection = Inspection(services, project.settings, servers, [], needs_keys=True)
        found += _project(inspection, with_warnings=True)
    return found + await _environment_findings(services, servers, thorough=False)


async def _environment_findings(
    services: RuntimeServices, servers: ServerTools, *, thorough: bool
) -> list[Finding]:
    """Only a `thorough` check reads the whole journal, which would delay active runs."""
    engine = services.config.settings.engine
    return [
        await _journal(services, thorough),
        *([await _engine(services, engine)] if engine else []),
        await invoke(partial(_sandbox, services)),
        _search(services),
        Finding("memory", *services.config.embedders.describe()),
        _model(services),
        *(
            Finding(f"provider {each.name}", "ok" if each.ready else "absent", each.detail)
            for each in services.models.describe()
        ),
        *(_server(name, offered) for name, offered in servers.items()),
        *(
            Finding(f"agent {name}", "problem" if problem else "ok", problem or "ready")
            for name, problem in (await health(services)).items()
        ),
    ]


def _project(inspection: Inspection, *, with_warnings: bool = False) -> Iterator[Finding]:
    found = inspection.findings()
    for each in found:
        if each.severity == "error":
            yield Finding("project", "problem", str(each))
        elif with_warnings and each.message not in inspection.machine_specific:
            yield Finding("project", "absent", f"warning: {each}")
    if all(each.severity != "error" for each in found):
        count = len(inspection.services.agents)
        yield Finding("project", "ok" if count else "absent", f"{count} agents and workflows")


def _variables(services: RuntimeServices) -> Iterator[Finding]:
    """No run can start without the passphrase. The others may be set only where a server runs."""
    for each in unset_variables(services.config.settings, services.config.env):
        detail = f"set {each.name} in the environment or in .env"
        yield Finding(each.setting, "problem" if each.setting == "encrypt" else "absent", detail)


async def _journal(services: RuntimeServices, thorough: bool) -> Finding:
    store = services.config.store
    try:
        if not store.exists:
            return Finding("journal", "ok", f"{store.name}, not yet written")
        survey = await store.verify_all() if thorough else SignatureReport()
        keys = await store.examine(thorough=thorough)
        unfinished = await store.runs(Selection(statuses=["waiting", "interrupted"]))
    except CoveyError as error:
        return Finding("journal", "problem", str(error))
    detail = f"{store.name}, {keys}, waiting or interrupted runs: {len(unfinished)}"
    if problems := survey.problems:
        more = len(problems) - MAX_PROBLEMS_SHOWN
        lines = [
            f"{store.name} is damaged. covey does not act on these parts:",
            *map(services.secrets.redact, problems[:MAX_PROBLEMS_SHOWN]),
            *([f"and {more:,} more"] if more > 0 else []),
            "Restore a backup, or erase a run with: covey purge RUN --unfinished",
        ]
        return Finding("journal", "problem", "\n".join(lines))
    if survey.unverifiable:
        lost = f"{survey.unverifiable:,} runs cannot be verified: their key was lost and replaced"
        return Finding("journal", "absent", f"{detail}\n{lost}")
    return Finding("journal", "ok", detail)


async def _engine(services: RuntimeServices, settings: Temporal) -> Finding:
    config = services.config
    scheduler = Scheduler(settings, config.settings.lease, config.env, config.folder)
    try:
        workers = await scheduler.workers()
    except CoveyError as error:
        return Finding("engine", "problem", config.secrets.redact(str(error)))
    where = f'Temporal at {scheduler.address}, queue "{settings.queue}"'
    if not workers:
        return Finding("engine", "problem", f"{where}, has no worker. Start one: covey worker")
    return Finding("engine", "ok", f"{where}, {workers} workers seen lately")


def _sandbox(services: RuntimeServices) -> Finding:
    config, policy = services.config, services.config.settings.policy
    sandbox = Sandbox(policy.sandbox, config.env)
    guards = config.registry.guards
    rules = policy.rules(project=guards.rules)
    workspace = Workspace(
        config.workspace, config.folder, config.store.path, rules, policy.paths, guards.scripts
    )
    try:
        (backend, failures), gaps = sandbox.backend(workspace), sandbox.lacking(workspace)
    except CoveyError as error:
        return Finding("sandbox", "absent", str(error))
    network = "allowed" if policy.sandbox.network else "open" if "network" in gaps else "closed"
    lines = [f"{backend.name}, network {network}, {policy.sandbox.memory_mb} MB"]
    for gap in gaps:
        then = "accepted by the policy" if gap in policy.sandbox.accept else "each command asks"
        lines.append(f"{GAPS[gap]} ({gap}): {then}")
    if gaps:
        lines += failures
        if sys.platform == "linux" and not failures:
            lines.append("Installing bubblewrap may close these.")
    return Finding("sandbox", "absent" if gaps else "ok", "\n".join(lines))


def _search(services: RuntimeServices) -> Finding:
    account = services.config.settings.web.search.account(services.config.env)
    if isinstance(account, str):
        return Finding("web search", "absent", account)
    ends = f" (end of service: {account.service.ends})" if account.service.ends else ""
    return Finding("web search", "ok", account.service.title + ends)


def _collection(services: RuntimeServices, name: str) -> Finding:
    from covey.documents.chunk import INSTALL_THE_EXTRA
    from covey.documents.formats import lacks_extra
    from covey.knowledge.files import find

    subject, config = f"knowledge {name}", services.config
    try:
        files = find(config.settings.knowledge[name], readable(config)).files
    except CoveyError as error:
        return Finding(subject, "problem", str(error))
    if count := sum(map(lacks_extra, files)):
        problem = f"{count:,} PDF or Word files need the documents extra. {INSTALL_THE_EXTRA}"
        return Finding(subject, "problem", problem)
    return Finding(subject, "ok" if files else "absent", f"{len(files):,} files")


def _model(services: RuntimeServices) -> Finding:
    if not (names := services.default_model()):
        return Finding("model", "absent", NO_MODEL)
    try:
        for name in names:
            services.require(services.model(name))
    except CoveyError as error:
        return Finding("model", "problem", str(error))
    return Finding("model", "ok", ", ".join(names))


def _server(name: str, offered: list[str] | CoveyError) -> Finding:
    if isinstance(offered, CoveyError):
        return Finding(f"mcp {name}", "problem", str(offered))
    return Finding(f"mcp {name}", "ok", f"{len(offered)} tools")
