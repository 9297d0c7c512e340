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
print(*(name.removeprefix("covey.") for name in sys.modules))
"""
UNUSED = {
    *("guard.possible_commands", "guard.shell_syntax", "guard.spelling", "guard.hooks.runner"),
    *("guard.hooks.protocol", "guard.grants.aps_keys", "guard.grants.aps_links"),
    *("guard.sandbox.sandbox", "guard.taint.history", "project.source", "project.discovery"),
    *("runtime.instructions", "state.memory.search", "types.bus", "types.feedback"),
}


@pytest.mark.slow
def test_a_run_with_a_plain_tool_imports_no_unused_feature(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", RUN], cwd=tmp_path, text=True)
    assert "guard.policy" in output.split()
    assert not UNUSED & {*output.split()}
