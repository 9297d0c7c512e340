import asyncio
import json
import re
import shlex

import pytest

import covey
from covey.adapters import OpenClawAdapter, as_skill
from covey.project.source import parse_yaml
from covey.testing.conformance import Basics, Effects, Structured
from tests.adapters.support import snippet
from tests.support import ROOT, covey_command, write_files


class TestASyncFunction(Basics, Structured, Effects):
    def call_skill(self, name, params):
        try:
            text = self.brain.answer(json.dumps(params, ensure_ascii=False))
        except RuntimeError as error:
            return {"success": False, "error": {"code": "DOWN", "message": str(error)}}
        return {"success": True, "data": json.loads(text) if name == "data" else text}

    def settings(self):
        return {"adapters": {"openclaw": OpenClawAdapter(self.call_skill)}}

    def make(self, brain):
        return covey.adapt("text", adapter="openclaw")

    def make_structured(self, brain):
        return covey.adapt("data", adapter="openclaw")

    def make_with_tool(self, brain, effect):
        reply = brain.reply
        brain.reply = lambda heard: (effect(), reply(heard))[1]
        return self.make(brain)


async def test_an_async_function_runs_names(runtime):
    async def call_skill(name, params):
        await asyncio.sleep(0)
        return [name, params["input"]]

    made = runtime(adapters={"openclaw": OpenClawAdapter(call_skill, {"analyst": "Analyses."})})

    assert (await made.run("openclaw:any", input=1)).result == ["any", 1]
    assert (await made.run("analyst", input=2)).result == ["analyst", 2]
    with pytest.raises(covey.ConfigError, match="unknown agent"):
        await made.run("any")


async def test_a_runtime_is_a_skill_for_another(runtime):
    def read(task):
        return [task.prompt, task.input, task.files[0].data.decode()]

    outer = runtime(adapters={"openclaw": OpenClawAdapter(as_skill(runtime(read), user="claw"))})

    outcome = await outer.run("openclaw:read", "Go.", input=1, files=[covey.File("a.txt", b"hi")])
    missing = await outer.run("openclaw:raed")

    assert outcome.result == ["Go.", 1, "hi"]
    assert [each.agent for each in await outer.runs(user="claw")] == ["read"]
    assert 'Did you mean "read"?' in missing.error.message


async def test_the_caller_of_a_skill_cannot_approve_or_name_a_path(runtime):
    async def gated(task, ctx):
        await ctx.approve("Go on?")

    skill = as_skill(runtime(gated))

    waiting = await skill("gated", {"yes": True})
    by_path = await skill("gated", {"files": ["notes.txt"]})

    assert (waiting["success"], waiting["status"]) == (False, "waiting")
    assert waiting["approvals"][0]["id"] in waiting["error"]["message"]
    assert (by_path["success"], by_path["error"]["kind"]) == (False, "config")


async def test_a_skill_that_waits_for_a_signal_asks_for_no_person(runtime):
    async def patient(task, ctx):
        await ctx.wait_for("signed")

    waiting = await as_skill(runtime(patient))("patient", {})

    assert waiting["error"]["message"] == 'the run waits for the signal "signed"'


async def test_a_skill_says_what_it_asks_and_how_to_answer(runtime):
    async def shop(task, ctx):
        return await ctx.ask("Which order?")

    alone, in_session = as_skill(runtime(shop)), as_skill(runtime(shop), session="s")

    asked = await alone("shop", {})
    assert f"Which order?\nAnswer with `covey answer {asked['run']}" in asked["error"]["message"]
    assert "next call" in (await in_session("shop", {}))["error"]["message"]
    assert (await in_session("shop", {"prompt": "7"}))["data"] == "7"


@pytest.mark.slow
def test_the_skills_commands_work(tmp_path):
    _, head, body = (ROOT / "skills/covey/SKILL.md").read_text().split("---\n", 2)
    commands = {words[0]: words for words in map(shlex.split, re.findall(r"-C PROJECT (.*)", body))}
    agent = """
        import covey

        @covey.agent
        async def gated(task, ctx):
            return [task.prompt, (await ctx.approve("Go on?")).approved]
    """
    write_files(tmp_path, {"agents/gated.py": agent})

    def do(verb, stdin="", **values):
        words = [
            values.get(word, word) for word in commands[verb] if word not in ("<", "TASK_FILE")
        ]
        return json.loads(covey_command(tmp_path, *words, stdin=stdin).stdout)

    waiting = do("run", "Hello.", NAME=do("agents")[0]["name"])
    do("approve", ID=waiting["approvals"][0]["id"])

    assert do("resume", RUN=waiting["run"])["result"] == ["Hello.", True]
    metadata = parse_yaml(head, "SKILL.md").value["metadata"]
    assert metadata == {"openclaw": {"requires": {"bins": ["covey"]}}}


def test_the_manuals_snippet():
    exec(snippet("OpenClaw"), names := {})

    assert "main" in names
