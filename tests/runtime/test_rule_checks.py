"""An `ask` or a `deny` that can match no tool stops the run."""

import pytest

import covey
from covey.adapters import BrowserAgent
from covey.testing import ScriptedModel, call
from tests.support import write_files
from tests.support.checks import check_project


@covey.tool
def refund() -> str:
    return "refunded"


@covey.agent
async def clerk(task, ctx):
    return await ctx.call_tool("refund")


@pytest.mark.parametrize("verdict", ["deny", "ask"])
@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("refunds", 'Did you mean "refund"?'),
        ("refund_*", 'Did you mean "refund"?'),
        ("bash(rm *)", 'Did you mean "Bash"?'),
        ("github", 'Did you mean "github.*"?'),
        ("gitub.merge", 'Did you mean "github.*"?'),
        ("browser.clik", 'Did you mean "browser.click"?'),
        ("zzz", "Correct the rule or remove it; `covey tools` lists the tools."),
    ],
)
async def test_the_run_does_not_start(runtime, verdict, rule, advice):
    servers = {"github": {"command": "never-started"}}
    policy = {verdict: [rule]}
    made = runtime(clerk, BrowserAgent(), tools=[refund], mcp_servers=servers, policy=policy)

    with pytest.raises(covey.ConfigError) as caught:
        await made.run("clerk")

    assert str(caught.value) == f'policy.{verdict}: "{rule}" matches no tool. {advice}'
    assert await made.runs() == []


async def test_check_and_a_run_give_the_file_and_line(tmp_path):
    files = {
        "covey.yaml": "policy:\n  deny:\n  - Bash(rm -rf *)\n  - wirte",
        "agents/a.md": "---\ntools: read\npolicy: {ask: [reed]}\n---\nWork.",
    }
    expected = [
        'agents/a.md:3: policy.ask: "reed" matches no tool. Did you mean "read"?',
        'covey.yaml:4: policy.deny: "wirte" matches no tool. Did you mean "write"?',
    ]
    found = await check_project(write_files(tmp_path, files))
    assert [str(each) for each in found if each.severity == "error"] == expected

    async with covey.Runtime.load(tmp_path, model=ScriptedModel([])) as made:
        with pytest.raises(covey.ConfigError) as caught:
            await made.run("a")
    assert sorted(str(caught.value).splitlines()) == expected


async def test_a_delegates_rule_stops_the_run_before_the_delegate_starts(runtime):
    model = ScriptedModel({"boss": [call("delegate", agent="worker", prompt="Refund.")]})
    worker = covey.ModelAgent("worker", tools=[refund], policy={"deny": ["refunds"]})
    made = runtime(covey.ModelAgent("boss", tools=["delegate"]), worker, model=model)

    outcome = await made.run("boss")

    assert (outcome.status, outcome.error.kind, len(model.requests)) == ("failed", "config", 1)
    assert outcome.error.message.startswith('agent "worker": policy.deny: "refunds" matches no')


async def test_a_resume_is_checked_too(runtime):
    waiting = await runtime(clerk, tools=[refund], policy={"ask": ["refund"]}).run("clerk")

    misspelt = runtime(clerk, tools=[refund], policy={"deny": ["refunds"]})
    assert (await misspelt.approve(waiting.approvals[0].id)).error.kind == "config"

    corrected = runtime(clerk, tools=[refund], policy={"deny": ["refund"]})
    assert (await corrected.resume(waiting.run)).status == "rejected"


def made_on_the_spot(name):
    return covey.tool(lambda: "done", name=name)


@pytest.mark.parametrize("way", ["object", "deps", "made", "state"])
async def test_a_rule_may_name_a_tool_that_is_not_registered(runtime, way):
    async def with_an_object(task, ctx):
        return await ctx.call_tool(ctx.deps or refund)

    async def making_one(task, ctx):
        return await ctx.call_tool(made_on_the_spot("_".join(["pay", task.prompt])))

    async def with_state(task, ctx):
        return await ctx.memory.keys()

    function, rule = {
        "object": (with_an_object, "refund"),
        "deps": (with_an_object, "from_deps"),
        "made": (making_one, "pay_alice"),
        "state": (with_state, "memory_keys"),
    }[way]
    deps = made_on_the_spot("from_deps") if way == "deps" else None

    outcome = await runtime(policy={"deny": [rule]}).run(function, "alice", deps=deps)

    assert outcome.status == "rejected"
