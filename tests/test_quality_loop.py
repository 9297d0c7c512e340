"""Runs docs/quality-loop.md in a shell, and the examples of docs/evaluation.md."""

import json
import os
import re
import shlex
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.emulator import Emulator, Say
from tests.support import COVEY, ROOT, write_files
from tests.test_docs import blocks, files_in

EVALUATION = ROOT / "docs/evaluation.md"


def follow_the_prompt(seen):
    """A clerk that knows the time limit and the bonus only from its instructions."""
    order = re.search(r"order (\d+)", seen.messages[0].text)[1]
    results = [each.text for each in seen.messages if each.role == "tool"]
    if not results:
        return Say(calls=[("lookup", {"order": order})])
    facts = json.loads(results[0])
    limit = re.search(r"Refuse if .* more than (\d+) days", seen.system)
    if limit and facts["days_ago"] > int(limit[1]):
        return Say(json.dumps({"refunded": False, "reply": "That is too late."}))
    if len(results) == 1:
        cents = facts["cents"] + sum(map(int, re.findall(r"Add (\d+) cents", seen.system)))
        return Say(calls=[("refund", {"order": order, "cents": cents})])
    return Say(json.dumps({"refunded": True, "reply": f"Done: {results[1]}"}))


def in_a_shell(line, last_code, env):
    script = f'covey() {{ {shlex.join(COVEY)} "$@"; }}\n(exit {last_code})\n{line}'
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["sh", "-c", script], env=env, encoding="utf-8", **streams)


@pytest.mark.slow
def test_the_quality_loop_goes_as_it_says(tmp_path):
    page = (ROOT / "docs/quality-loop.md").read_text(encoding="utf-8")
    codes, code = [], 0
    with Emulator() as emulator:
        emulator.respond = follow_the_prompt
        env = os.environ | {
            "COVEY_MODEL": "anthropic/claude-sonnet-5-6",
            "ANTHROPIC_API_KEY": "test",
            "ANTHROPIC_BASE_URL": emulator.url,
        }
        for text, console in re.findall(r"(.*?)^```console\n(.*?)^```", page, re.M | re.DOTALL):
            write_files(tmp_path, files_in(text))
            if "does not need production's journal" in text:
                shutil.rmtree(tmp_path / ".covey")
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", console, re.MULTILINE):
                done = in_a_shell(line, code, env)
                pattern = ".*".join(map(re.escape, shown.split("...")))
                assert re.fullmatch(pattern, done.stdout, re.DOTALL), f"{line}\n{done.stdout}"
                code = done.returncode
                codes += [(line.split()[1], code)] * line.startswith("covey ")

    assert codes == [
        *[("run", 0)] * 2,
        *[("feedback", 0)] * 2,
        ("cases", 0),
        *[("eval", 0)] * 3,
        ("eval", 1),
    ]
    assert (tmp_path / "refunds.txt").read_text() == "7 1200\n8 4500\n"
    tests = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert {each.get("name"): len(each) for each in tests} == {"late": 1, "recent": 0}
    assert "**Failed:** clerk passed 3 of 6" in (tmp_path / "summary.md").read_text()


async def test_the_evaluation_pages_test_passes():
    (code,) = blocks(EVALUATION, "python")
    exec(code, names := {})

    await names["test_the_clerk_refunds_damaged_orders"]()


async def test_the_evaluation_pages_cases_pass(runtime):
    @covey.tool(read_only=True)
    def lookup(order: str) -> dict:
        """An order."""
        return {"days_ago": 3}

    @covey.tool(approval=True)
    def refund(order: str) -> str:
        """Pay back."""
        raise AssertionError("a protected case ran an effect")

    looks_up = call("lookup", order="7")
    script = [looks_up, "Too late."]
    script += ["Which?", looks_up, "Delivered.", call("refund", order="7"), "I may not."]
    model = ScriptedModel(script)
    clerk = covey.ModelAgent("clerk", model=model, tools=[lookup, refund])
    loan = covey.agent(lambda: {"decision": "approve", "rate": 4}, name="loan")
    strong, *chats = map(json.loads, "".join(blocks(EVALUATION, "json")).splitlines())

    (await runtime().evaluate(loan, [strong])).check()
    (await runtime().evaluate(clerk, chats, concurrency=1)).check()
    model.assert_done()
