"""What a run has no use for is not imported, since each module slows every start."""

import subprocess
import sys

import pytest

RUN = """
import sys
import covey
from covey.testing import ScriptedModel, call

def double(number: int) -> int:
    return 2 * number

model = ScriptedModel([call("double", number=1), "2"])
agent = covey.ModelAgent("clerk", model=model, tools=[double])
with covey.Runtime() as runtime:
    assert runtime.run_sync(agent, "Go.").status == "completed"
print(*(name.removeprefix("covey.guard.") for name in sys.modules))
"""
UNUSED = {
    *("possible_commands", "shell_syntax", "spelling", "hooks.runner", "hooks.protocol"),
    *("grants.aps_keys", "grants.aps_links", "sandbox.sandbox", "taint.history"),
}


@pytest.mark.slow
def test_a_run_with_a_plain_tool_imports_no_unused_guard(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", RUN], cwd=tmp_path, text=True)
    assert "policy" in output.split()
    assert not UNUSED & {*output.split()}
