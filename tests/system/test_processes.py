"""Child processes do not outlive covey, even when it has no chance to stop them."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, until, write_files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name == "nt", reason="looks at processes with POSIX signals"),
]

PROGRAM = """
    import sys
    import covey
    from covey.testing import ScriptedModel, call

    with covey.Runtime.load(".", model=ScriptedModel([{call}]), yes=True) as runtime:
        sys.exit(str(runtime.run_sync("a", "Go.")))
"""


def is_running(pid):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return True


def count_children(pid):
    parents = subprocess.run(["ps", "-A", "-o", "ppid="], capture_output=True, text=True).stdout
    return parents.split().count(str(pid))


async def assert_children_end_with_covey(folder, call):
    """The children list their ids in `pids`, and then create `hanging`."""
    write_files(folder, {"program.py": PROGRAM.format(call=call)})
    with subprocess.Popen([sys.executable, "program.py"], stdin=subprocess.DEVNULL) as process:
        try:
            await until(lambda: Path("hanging").exists() or process.poll() is not None)
            children = [int(pid) for pid in Path("pids").read_text().split()]
            assert children
            assert all(map(is_running, children))
            # A hook can get this far before covey has started its second child, the watchdog.
            await until(lambda: count_children(process.pid) > 1)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    try:
        async with asyncio.timeout(60):  # Left alone, the children last for two minutes.
            await until(lambda: not any(map(is_running, children)))
    finally:
        for pid in filter(is_running, children):
            os.kill(pid, signal.SIGKILL)


async def test_an_mcp_server_that_ignores_the_end_of_its_input(tmp_path):
    server = {"command": "python", "args": [str(ROOT / "tests/tools/mcp_server.py"), "stubborn"]}
    files = {
        ".mcp.json": json.dumps({"mcpServers": {"calc": server}}),
        "agents/a.py": """
            import covey

            @covey.agent
            async def a(task, ctx):
                await ctx.call_tool("calc.hang", {})
        """,
    }

    await assert_children_end_with_covey(write_files(tmp_path, files), "")


async def test_a_command_hook_and_what_it_started(tmp_path):
    hook = {"type": "command", "command": "sleep 120 & echo $$ $! > pids; touch hanging; wait"}
    files = {
        ".claude/settings.json": json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}),
        "agents/a.md": "Work.",
        "notes.txt": "hello",
    }

    await assert_children_end_with_covey(
        write_files(tmp_path, files), 'call("read", path="notes.txt")'
    )
