import inspect

import pytest

from tests.runtime.crashtest.corpus import loops_over_a_set
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

AGENT = """
import time
from pathlib import Path

import covey


@covey.agent
async def notify(task, ctx):
    print("Starting.")
    {}
    await ctx.step("send", str, "sent")
"""
MISTAKE = 'Path("sent.txt").write_text("sent")'


def write_agent(folder, line):
    write_files(folder, {"agents/notify.py": AGENT.format(line)})


def test_a_mistake_is_found_and_its_fix_passes_on_the_same_record(tmp_path):
    write_agent(tmp_path, MISTAKE)
    covey_command(tmp_path, "run", "notify", "--id", "r1")
    covey_command(tmp_path, "export", "r1", "r1.jsonl")
    (tmp_path / "sent.txt").unlink()

    done = covey_command(tmp_path, "crashtest", "r1")
    assert done.returncode == 1
    assert done.stdout.startswith("agents/notify.py:10: this writes to sent.txt outside a step")
    assert done.stdout.endswith("Run r1 was stopped and resumed at 3 points: 1 problem.\n")

    report = covey_json(tmp_path, "crashtest", "r1.jsonl", code=1)
    (finding,) = report.pop("findings")
    assert report == {"run": "r1", "points": 3, "notes": []}
    assert (finding["kind"], finding["step"], finding["code"]) == ("write", "notify", MISTAKE)

    write_agent(tmp_path, 'await ctx.step("save", Path("sent.txt").write_text, "sent")')
    report = covey_json(tmp_path, "crashtest", "r1.jsonl")
    assert report["findings"] == []
    assert "notify/save" in report["notes"][0]
    assert not (tmp_path / "sent.txt").exists()


def test_the_order_of_a_set_is_found_from_another_process(tmp_path, monkeypatch):
    source = inspect.getsource(loops_over_a_set).replace("ctx.deps.send", "str")
    write_files(tmp_path, {"agents/invite.py": f"import covey\n@covey.agent\n{source}"})
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    covey_command(tmp_path, "run", "loops_over_a_set", "--id", "r1", timeout=60)

    monkeypatch.setenv("PYTHONHASHSEED", "2")
    (finding,) = covey_json(tmp_path, "crashtest", "r1", code=1, timeout=60)["findings"]

    assert (finding["kind"], finding["where"]) == ("changed", "agents/invite.py:6")


@pytest.mark.parametrize(("source", "said"), [("r9", "r9"), ("bad.jsonl", "not an exported run")])
def test_what_is_not_a_run_is_refused(tmp_path, source, said):
    write_files(tmp_path, {"bad.jsonl": "[]", "agents/notify.py": AGENT.format("pass")})

    done = covey_command(tmp_path, "crashtest", source)

    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
