"""Install the pinned peers, run the workloads, verify the counts and print Markdown tables."""

import argparse
import http.client
import json
import math
import os
import platform
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from importlib import metadata
from itertools import chain
from pathlib import Path

from publish import RESULTS, publish
from results import Json
from tables import in_detail

HERE = Path(__file__).resolve().parent
VENVS = Path(os.environ.get("PEERBENCH_VENVS", "~/.cache/peerbench")).expanduser().resolve()

CONTENDERS = {  # name: (script in contenders/, file in pins/ or None for this environment)
    "covey": ("with_covey", None),
    "covey-effects": ("with_covey_effects", None),
    "floor": ("floor", "floor"),
    "floor-durable": ("floor_durable", "floor"),
    "floor-sdk": ("floor_sdk", "floor-sdk"),
    "langgraph": ("with_langgraph", "langgraph"),
    "pydantic-ai": ("with_pydantic_ai", "pydantic-ai"),
    "openai-agents": ("with_openai_agents", "openai-agents"),
    "agno": ("with_agno", "agno"),
    "crewai": ("with_crewai", "crewai"),
    "langgraph-sqlite": ("with_langgraph_sqlite", "langgraph-sqlite"),
    "langgraph-delta": ("with_langgraph_delta", "langgraph-sqlite"),
    "pydantic-ai-steps": ("with_pydantic_ai_steps", "pydantic-ai-steps"),
    "pydantic-ai-dbos": ("with_pydantic_ai_dbos", "pydantic-ai-dbos"),
    "openai-agents-sqlite": ("with_openai_agents_sqlite", "openai-agents"),
}
PACKAGES = {  # file in pins/: the packages whose versions are published
    "floor": ["aiohttp"],
    "floor-sdk": ["openai"],
    "langgraph": ["langgraph", "langchain"],
    "langgraph-sqlite": ["langgraph", "langgraph-checkpoint-sqlite"],
    "pydantic-ai": ["pydantic-ai-slim"],
    "pydantic-ai-steps": ["pydantic-ai-slim", "pydantic-ai-harness"],
    "pydantic-ai-dbos": ["pydantic-ai-slim", "dbos"],
    "openai-agents": ["openai-agents"],
    "agno": ["agno"],
    "crewai": ["crewai"],
}
# The published ratios are between these, so they run every round.
COMPARED = ("floor", "covey")
# Contenders whose names start so must report the cost that the server billed.
KNOW_PRICES = ("floor", "covey", "pydantic-ai")
USUAL = [
    *("floor", "floor-durable", "covey", "covey-effects", "agno", "langgraph", "pydantic-ai"),
    *("openai-agents", "langgraph-sqlite", "pydantic-ai-steps", "pydantic-ai-dbos"),
]
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
NOT_RUN = "not run"
FIGURES = (
    *("wall_s", "cpu_s", "process_wall_s", "process_cpu_s", "rss_mb"),
    *("cpu_ms", "wall_ms", "gap_ms", "disk_kb", "sent_kb", "server_cpu_s", "usd"),
)


@dataclass(frozen=True)
class Workload:
    kind: str
    repeats: int
    runs: int = 1
    tool_turns: int = 0
    result_bytes: int = 0
    latency: float = 0.0
    chunks: int = 0
    too_slow: tuple[str, ...] = ()  # Run only if `--only` names them.


WORKLOADS = {
    "loop20": Workload("loop", 21, tool_turns=20, result_bytes=1024),
    "loop200": Workload("loop", 11, tool_turns=200, result_bytes=1024),
    "priced": Workload("priced", 11, tool_turns=20, result_bytes=1024, chunks=200),
    "fanout": Workload(
        "fanout",
        5,
        runs=1000,
        tool_turns=2,
        result_bytes=1024,
        latency=0.2,
        too_slow=("pydantic-ai-steps", "pydantic-ai-dbos"),
    ),
    "cold": Workload("cold", 15),
}


class RunError(Exception):
    """A contender crashed, ran out of time or did not do the stated work."""


def install(pins: str) -> Path:
    """Return the venv for a pins file, building it unless it is up to date."""
    source, venv = HERE / "pins" / f"{pins}.txt", VENVS / pins
    stamp = venv / "pins.txt"
    if not stamp.exists() or stamp.read_text() != source.read_text():
        subprocess.run(["uv", "venv", "-q", "--clear", "-p", sys.executable, venv], check=True)
        sync = ["uv", "pip", "sync", "-q", "--compile-bytecode", "-p", str(venv), str(source)]
        subprocess.run(sync, check=True)
        shutil.copy(source, stamp)
    return venv


def bytes_in(folder: Path) -> int:
    return sum(p.stat().st_size for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc")


def control(port: int, path: str, body: Json | None = None) -> Json:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        return dict(json.load(connection.getresponse()))
    finally:
        connection.close()


def execute(command: list[str], home: str, timeout: float) -> Json:
    """Run a contender; return its JSON line plus what the kernel measured."""
    env = {"PATH": os.environ["PATH"], "HOME": home, "LANG": "C.UTF-8"} | NO_TELEMETRY
    env["PYTHONPATH"] = str(HERE.parents[1] / "src")  # This checkout, whichever is installed.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        timer = threading.Timer(timeout, os.kill, (child.pid, signal.SIGKILL))
        timer.start()
        try:
            _, child.returncode, usage = os.wait4(child.pid, 0)
        finally:
            timer.cancel()
        wall = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        lines = [line for line in out if line.startswith("{")]
        if wall >= timeout:
            raise RunError(f"over {timeout:g} s")
        if child.returncode or not lines:
            errors = err.read().strip() or "no JSON line"
            print(errors[-2000:], file=sys.stderr)
            raise RunError(errors.splitlines()[-1][:100])
    return dict(json.loads(lines[-1])) | {
        "process_wall_s": wall,
        "process_cpu_s": usage.ru_utime + usage.ru_stime,
        "rss_mb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }


def measure(
    name: str, command: list[str], load: Workload, port: int, home: str, timeout: float
) -> Json:
    settings = {"latency": load.latency, "result_bytes": load.result_bytes, "chunks": load.chunks}
    control(port, "/reset", settings)
    with tempfile.TemporaryDirectory() as state:
        options = [
            *(load.kind, "--base-url", f"http://127.0.0.1:{port}/v1", "--state-dir", state),
            *("--runs", str(load.runs), "--tool-turns", str(load.tool_turns)),
            *("--result-bytes", str(load.result_bytes)),
        ]
        sample = {"usd": 0} | execute(command + options, home, timeout) | control(port, "/stats")
        sample["disk_kb"] = bytes_in(Path(state)) / 1000
        effects = Path(state, "effects.txt")
        sample["effects"] = len(effects.read_text().split()) if effects.exists() else 0
    calls = load.runs * (load.tool_turns + 1)
    expected = dict.fromkeys(["jobs", "finished", "correct"], load.runs) | {
        "model_calls": calls,
        "streamed_calls": calls,
        "tool_results": load.runs * load.tool_turns,
        "tools_declared": [5],
        "bad_requests": 0,
    }
    if load.kind == "priced":
        expected["whole_replies"] = load.runs * load.tool_turns
        expected["effects"] = load.runs * load.tool_turns + 1  # The warm-up job has one.
    wrong = [f"{k} {sample.get(k)}, not {v}" for k, v in expected.items() if sample.get(k) != v]
    has_cost = load.kind == "priced" and (sample["usd"] or name.startswith(KNOW_PRICES))
    if has_cost and not math.isclose(sample["usd"], sample["billed_usd"], rel_tol=1e-3):
        wrong.append(f"usd {sample['usd']}, not {sample['billed_usd']}")
    if wrong:
        raise RunError("; ".join(wrong))
    return sample | {
        "cpu_ms": 1000 * sample["cpu_s"] / calls,
        "wall_ms": 1000 * sample["wall_s"] / calls,
        "sent_kb": sample["bytes_in"] / 1000,
    }


def sample_all(
    commands: dict[str, list[str]], load: Workload, port: int, home: str, args: argparse.Namespace
) -> Json:
    """Contenders take turns, so that drift hits all alike.

    The compared two run back to back, and swap places each round.
    """
    samples: dict[str, list[Json]] = {name: [] for name in commands}
    failed = dict.fromkeys(load.too_slow if args.only is USUAL else (), NOT_RUN)
    # Round 0 only fills caches, which an earlier workload does too.
    first = 0 if load.kind == "cold" == args.workloads[0] else 1
    for round_ in range(first, (args.repeats or load.repeats) + 1):
        pair = [name for name in COMPARED[:: -1 if round_ % 2 else 1] if name in commands]
        for name in [*pair, *(name for name in commands if name not in pair)]:
            spent = sum(sample["process_wall_s"] for sample in samples[name])
            if name in failed or (name not in COMPARED and spent > args.allowance):
                continue
            print(f"{load.kind}, round {round_}: {name}", file=sys.stderr)
            try:
                sample = measure(name, commands[name], load, port, home, args.timeout)
            except (RunError, OSError) as error:
                failed[name] = str(error)
                continue
            if round_:
                samples[name].append({key: round(sample[key], 4) for key in FIGURES})
    return {"kind": load.kind, "samples": samples, "failed": failed}


def benchmark(commands: dict[str, list[str]], args: argparse.Namespace) -> Json:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10_240), hard))
    workloads = {}
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen([sys.executable, HERE / "server.py"], stdout=subprocess.PIPE) as server,
    ):
        try:
            assert server.stdout
            port = int(server.stdout.readline())
            for title in args.workloads:
                workloads[title] = sample_all(commands, WORKLOADS[title], port, home, args)
                print(f"### {title}\n\n{in_detail(workloads[title])}\n", flush=True)
        finally:
            server.terminate()
    versions = {name: version_of(name) for name in args.only}
    return {"machine": machine(), "versions": versions, "workloads": workloads}


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    processor = model[1] if model else platform.machine()
    python = platform.python_version()
    return f"{os.cpu_count()} cores ({processor}), {platform.system()}, Python {python}"


def version_of(name: str) -> str:
    if not (pins := CONTENDERS[name][1]):
        return metadata.version("covey")
    pinned = dict(re.findall(r"(?m)^(\S+)==(\S+)", (HERE / "pins" / f"{pins}.txt").read_text()))
    return ", ".join(f"{package} {pinned[package]}" for package in PACKAGES[pins])


def command_of(name: str) -> list[str]:
    script, pins = CONTENDERS[name]
    python = install(pins) / "bin/python" if pins else sys.executable
    return [str(python), str(HERE / "contenders" / f"{script}.py")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=CONTENDERS, default=USUAL)
    add("--extra", action="append", default=[], metavar="NAME=COMMAND", help="outside contender")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--repeats", type=int, help="in place of each workload's own number")
    add("--allowance", type=float, default=2, help="seconds after which a peer is not repeated")
    add("--timeout", type=float, default=50, help="seconds allowed for one process")
    add("--json", type=Path, help="also write every sample to this file")
    add("--publish", action="store_true", help="write results.json, the chart and the figures")
    add("--install-only", action="store_true")
    args = parser.parse_args()
    if any(not extra.partition("=")[2] for extra in args.extra):
        parser.error("--extra must be NAME=COMMAND")
    if args.publish and not ({*args.only} >= {*COMPARED} and {*args.workloads} == {*WORKLOADS}):
        parser.error(f"--publish needs every workload, and {' and '.join(COMPARED)}")

    commands = {name: command_of(name) for name in args.only}
    for name, _, command in (extra.partition("=") for extra in args.extra):
        commands[name] = shlex.split(command)
    if args.install_only:
        return

    results = benchmark(commands, args)
    for file in filter(None, [args.json, args.publish and RESULTS]):
        file.write_text(json.dumps(results, indent=1) + "\n")
    failures = [each["failed"].items() for each in results["workloads"].values()]
    # That a peer runs out of time is a result.
    if any(
        name in COMPARED or not why.startswith(("over ", NOT_RUN)) for name, why in chain(*failures)
    ):
        sys.exit("A contender failed.")
    if args.publish:
        publish(results)


if __name__ == "__main__":
    main()
