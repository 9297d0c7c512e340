"""Commands about the project itself."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from covey.cli.loading import export_dotenv
from covey.cli.options import json_option
from covey.cli.output import (
    EXIT_FAILED,
    EXIT_USAGE,
    counted,
    note,
    print_json,
    print_table,
    print_text,
    printable,
    stdout_diverted,
)

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Coroutine

    from covey.project.problems import Diagnostic
    from covey.runtime.checks.exposure import Exposure
    from covey.runtime.checks.tool_risks import Effect
    from covey.runtime.services import RuntimeServices

T = TypeVar("T")


def _inspect(query: "Callable[[RuntimeServices], Awaitable[list[Any]]]") -> tuple[list[Any], int]:
    """Return what `query` finds in the project, and an exit code that reports broken files."""
    from covey.cli.invocation import Invocation

    with Invocation() as invocation:
        services = invocation.services
        return invocation.quietly(query(services)), EXIT_USAGE if services.registry.problems else 0


def _check_folder(query: "Callable[[Path], Coroutine[Any, Any, T]]") -> T:
    """For commands that load the project themselves, and go on however broken it is."""
    import asyncio
    from contextlib import suppress

    from covey.types.errors import ConfigError

    with suppress(ConfigError):
        export_dotenv()
    with stdout_diverted():
        return asyncio.run(query(Path.cwd()))


@click.command(epilog="\b\nExample:\n  covey agents --json")
@click.option(
    "--check",
    is_flag=True,
    help="Also check each adapter's agent, and print its problem if it has one.",
)
@json_option
def agents(check: bool, as_json: bool) -> int:
    """List the project's agents and workflows."""
    from covey.runtime.checks.health import with_problems
    from covey.runtime.checks.preflight import warn_of_unknown_tools
    from covey.runtime.inventory import list_agents

    async def query(services: "RuntimeServices") -> list[Any]:
        warn_of_unknown_tools(services)
        return await (with_problems if check else list_agents)(services)

    found, code = _inspect(query)
    if as_json:
        print_json(found)
    elif found:
        keys = ("name", "kind", *["problem"] * check, "description")
        rows = [[each[key] or "" for key in keys] for each in found]
        print_table([key.upper() for key in keys], rows)
    else:
        note("No agents here. Write agents/NAME.md, or start from an example with `covey init`.")
        note('Or use the built-in team: covey run supervisor "A task"')
    return code


@click.command(epilog="\b\nExample:\n  covey tools")
@json_option
def tools(as_json: bool) -> int:
    """List the tools that agents can be given. This starts the project's MCP servers."""
    from covey.runtime.inventory import list_tools

    found, code = _inspect(list_tools)
    if as_json:
        print_json(found)
    else:
        rows = [
            (each["name"], each["source"], each["description"].partition("\n")[0]) for each in found
        ]
        print_table(("NAME", "FROM", "DESCRIPTION"), rows)
    return code


@click.command(epilog="\b\nExamples:\n  covey check\n  covey check --runs")
@click.option("--strict", is_flag=True, help="Count warnings about the files as errors.")
@click.option(
    "--runs",
    is_flag=True,
    help="Check instead that the unfinished runs can resume with today's code.",
)
@json_option
def check(strict: bool, runs: bool, as_json: bool) -> int:
    """Find the mistakes in the project's files. Starts its MCP servers, and calls no model."""
    from dataclasses import asdict

    from covey.runtime.checks.project import inspecting

    async def query(folder: Path) -> "tuple[list[Diagnostic], list[Exposure]]":
        async with inspecting(folder) as inspection:
            return inspection.findings(strict=strict), await inspection.exposures()

    if runs:
        return _check_runs(strict=strict, as_json=as_json)
    found, exposures = _check_folder(query)
    errors = [each for each in found if each.severity == "error"]
    if as_json:
        error = {"kind": "config", "message": "\n".join(map(str, errors))} if errors else None
        listed = {"problems": [*map(asdict, found)], "exposures": [*map(asdict, exposures)]}
        print_json(listed | {"error": error})
    else:
        _print_exposures(exposures)
        for each in found:
            print_text(": ".join(filter(None, [each.where, each.severity, each.message])))
        counts = {"error": len(errors), "warning": len(found) - len(errors)}
        note(", ".join(counted(n, what) if n else f"no {what}s" for what, n in counts.items()))
    return EXIT_USAGE if errors else 0


def _print_exposures(exposures: "list[Exposure]") -> None:
    """Agents with the same sources and effects share an entry."""
    alike: dict[tuple[tuple[str, ...], tuple[Effect, ...]], list[str]] = {}
    for each in exposures:
        alike.setdefault((each.sources, each.effects), []).append(each.agent)
    for (sources, effects), names in alike.items():
        lines = [f"{', '.join(names)} may act on untrusted text from {', '.join(sources)}"]
        lines += [f"  {each.name}: {_when_it_asks(each)}" for each in effects]
        print_text("\n".join(lines))


def _when_it_asks(effect: "Effect") -> str:
    rules = ", ".join(effect.allowed_by)
    if not effect.asks:
        return f"never asks (allow: {rules})"
    exceptions = [f"its targets are trusted ({', '.join(effect.targets)})"] * bool(effect.targets)
    exceptions += [f"a rule allows the call ({rules})"] * bool(rules)
    return "asks" + f", unless {' or '.join(exceptions)}" * bool(exceptions)


def _check_runs(*, strict: bool, as_json: bool) -> int:
    """With `strict`, a run that could not be checked counts as a failure too."""
    from collections import Counter
    from dataclasses import asdict

    from covey.cli.invocation import Invocation

    with Invocation() as invocation:
        checks = invocation.quietly(invocation.runtime.check_runs())
    counts, listed = Counter(e.verdict for e in checks), [e for e in checks if e.verdict != "ok"]
    if as_json:
        print_json({"checked": len(checks), "runs": [asdict(each) for each in listed]})
    else:
        for each in listed:
            print_text(printable(f"{each.run} ({each.agent}): {each.verdict}: {each.detail}"))
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        note(f"Unfinished runs: {summary or 'none'}.")
    fails = counts["changed"] or counts["broken"] or (strict and counts["unchecked"])
    return EXIT_FAILED if fails else 0


@click.command(epilog="\b\nExample:\n  covey graph loan > loan.mmd")
@click.argument("name")
@json_option
def graph(name: str, as_json: bool) -> None:
    """Draw a workflow, or whom an agent may delegate to, as a Mermaid flowchart."""
    from covey.cli.invocation import Invocation
    from covey.runtime.inventory import draw

    with Invocation() as invocation:
        chart = draw(invocation.services, name)
    if as_json:
        print_json({"name": name, "mermaid": chart})
    else:
        print_text(chart)


@click.command(epilog="\b\nExample:\n  covey schema workflow > workflow.schema.json")
@click.argument("kind", type=click.Choice(["covey", "workflow", "agent"]))
@json_option
def schema(kind: str, as_json: bool) -> None:
    """Print the JSON Schema of covey.yaml, a workflow file or an agent's frontmatter."""
    from covey.project.schemas import schema_of

    print_json(schema_of(kind))


@click.command(epilog="\b\nExample:\n  covey doctor")
@json_option
def doctor(as_json: bool) -> int:
    """Test the project's files, the journal, the keys, the sandbox and the MCP servers.

    This also names memory's embedder and counts each knowledge collection's files. It starts the
    MCP servers, and calls no model.
    """
    from dataclasses import asdict

    from covey.runtime.checks.doctor import examine

    findings = _check_folder(examine)
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        marks = {"ok": "✓", "absent": "-", "problem": "✗"}
        width = max(len(finding.subject) for finding in findings)
        lines = [f"{marks[f.state]} {f.subject:{width}}  {f.detail}" for f in findings]
        print_text("\n".join(line.replace("\n", "\n" + " " * (width + 4)) for line in lines))
    return EXIT_FAILED if any(finding.state == "problem" for finding in findings) else 0


@click.command(epilog="\b\nExample:\n  covey -C my-project init loan")
@click.argument("example", default="quickstart")
@json_option
def init(example: str, as_json: bool) -> None:
    """Start a project in this folder from an example. No file is overwritten.

    \b
    quickstart   a lead who delegates to a reader and a writer (the default)
    loan         workflows that decide loans; needs no key
    order        an order with webhooks, waits and undo; needs no key
    research     a supervisor with a researcher and a coder
    coding-team  agents that change code and test it
    tender       specialists who assess a set of documents
    werewolf     a game that agents run and play
    mixed-team   agents of other frameworks in one workflow
    scripts      short programs that use the Python API
    support      a support chat inside a FastAPI service
    """
    from covey.project.examples import copy_example

    written = copy_example(example, Path.cwd())
    if as_json:
        print_json(written)
    else:
        print_text("\n".join(written))
        note("README.md says what to try first.")


COMMANDS = (agents, tools, check, graph, schema, doctor, init)
