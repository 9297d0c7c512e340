import asyncio
import json
import re

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import covey_command, write_files


@pytest.fixture
def audit(cli):
    async def entries(run, *flags):
        return json.loads(await cli("audit", run, "--json", *flags))["entries"]

    return entries


def outline(entries):
    return [(each["event"], each["step"]) for each in entries]


def only(entries, event, step=None):
    """The one such entry, without what every entry has."""
    (found,) = (e for e in entries if e["event"] == event and step in (None, e["step"]))
    usual = ("seq", "at", "step", "agent", "category", "event")
    return {key: value for key, value in found.items() if key not in usual}


def giving(name, result):
    return covey.agent(lambda: result, name=name)


@covey.tool(approval=True)
def refund(cents: int) -> str:
    """Refund an order."""
    return f"refunded {cents}"


async def test_a_corrected_call_is_listed_once_across_a_resume(runtime, audit):
    model = ScriptedModel([call("refund", cents=900), "Done."])
    clerk = covey.ModelAgent("clerk", tools=[refund])
    settings = {"model": model, "policy": {"ask": ["refund"]}}
    waiting = await runtime(clerk, **settings).run("clerk", "Refund.", id="r", user="u1")
    id = waiting.approvals[0].id
    await runtime(clerk, **settings).approve(id, by="ann", note="less", arguments={"cents": 5})

    entries = await audit("r")

    step = "clerk/refund-1.1"
    assert outline(entries) == [
        ("run_started", None),
        ("agent_input", "clerk"),
        ("tool_call", step),
        ("policy", step),
        ("approval_asked", step),
        ("run_ended", None),
        ("run_resumed", None),
        ("approval_answered", step),
        ("tool_result", step),
        ("agent_output", "clerk"),
        ("run_ended", None),
    ]
    assert {each["agent"] for each in entries} == {"clerk"}
    assert only(entries, "run_started") == {"user": "u1"}
    assert only(entries, "tool_call") == {
        "tool": "refund",
        "arguments": {"cents": 5},
        "original_arguments": {"cents": 900},
    }
    assert only(entries, "policy") == {
        "tool": "refund",
        "verdict": "ask",
        "rule": "refund",
        "risk": "high",
    }
    assert only(entries, "approval_answered") == {
        "id": id,
        "approved": True,
        "by": "ann",
        "note": "less",
        "arguments": {"cents": 5},
    }
    assert only(entries, "tool_result") == {"tool": "refund", "result": "refunded 5"}

    detailed = await audit("r", "--log-level", "detailed")
    assert only(detailed, "model_reply", "clerk/turn-2") == {
        "model": "scripted/model",
        "reply": {"role": "assistant", "text": "Done."},
    }
    request = only(detailed, "model_request", "clerk/turn-2")["request"]
    assert request["after"] == "turn-1"
    assert "refunded 5" in request["messages"][0]["text"]


async def test_an_effect_that_ran_twice_is_listed_twice(runtime, audit):
    tries = []

    @covey.tool(idempotent=True, timeout=0.2)
    async def send(to: str) -> str:
        """Send it."""
        tries.append(to)
        return "sent" if len(tries) > 1 else await asyncio.Future()

    @covey.agent
    async def mailer(task, ctx):
        return await ctx.call_tool(send, {"to": "ann"})

    await runtime(mailer).run("mailer", id="r")

    entries = await audit("r")
    assert only(entries, "tool_call") == {"tool": "send", "arguments": {"to": "ann"}}
    assert only(entries, "tool_repeated") == only(entries, "tool_call")


async def test_approvals_that_expire_or_are_withdrawn(runtime, audit, clock):
    @covey.agent
    async def gates(task, ctx):
        await ctx.approve("Quick?", name="quick", expires_in=3600, check=False)
        await ctx.approve("Slow?", name="slow")

    team = runtime(gates, clock=clock)
    await team.run("gates", id="r")
    clock.skip("1h")
    await team.resume("r")
    await team.cancel("r")

    assert [each for each in outline(await audit("r")) if "approval" in each[0]] == [
        ("approval_asked", "gates/quick"),
        ("approval_expired", "gates/quick"),
        ("approval_asked", "gates/slow"),
        ("approval_withdrawn", "gates/slow"),
    ]


def loan(**keys):
    @covey.agent
    def risk():
        raise ValueError("no data on OUTPUT-MARK")

    return covey.Conditional(
        "loan",
        initial=giving("credit", {"score": 700, "memo": "OUTPUT-MARK"}),
        routing_rules=[
            {
                "condition": "credit.score > 650 and who != credit.memo",
                "agents": [risk, {"agent": giving("offer", "yes"), "input": "${credit.memo}"}],
            }
        ],
        **{"fallback": {"agent_error": "skip_agent"}} | keys,
    )


CASE = {"who": "INPUT-MARK"}


async def test_decisions_and_detours_come_with_their_reasons(runtime, audit):
    await runtime(loan()).run("loan", input=CASE, id="r")

    entries = await audit("r")

    assert only(entries, "decision") == {
        "about": "route 1 (risk, offer)",
        "rule": "credit.score > 650 and who != credit.memo",
        "outcome": True,
        "values": {"credit.score": 700, "who": "INPUT-MARK", "credit.memo": "OUTPUT-MARK"},
    }
    reason = "ValueError: no data on OUTPUT-MARK"
    assert only(entries, "agent_failed") == {"kind": "error", "message": reason}
    assert only(entries, "detour") == {
        "about": "loan/risk",
        "action": "skipped",
        "to": None,
        "reason": reason,
    }
    assert only(entries, "agent_input", "loan/offer") == {
        "input": "OUTPUT-MARK",
        "context": {"credit": {"score": 700, "memo": "OUTPUT-MARK"}},
    }


@pytest.mark.parametrize("remedy", ["skip_agent", "fail", "manual_review"])
@pytest.mark.parametrize(
    ("category", "mark"), [("agent_outputs", "OUTPUT-MARK"), ("agent_inputs", "INPUT-MARK")]
)
async def test_what_is_excluded_comes_out_nowhere(runtime, cli, category, mark, remedy):
    flow = loan(audit={"exclude": [category]}, fallback={"agent_error": remedy})
    await runtime(flow).run("loan", input=CASE, id="r")

    for flags in ((), ("--json",), ("--log-level", "detailed")):
        printed = await cli("audit", "r", *flags)
        assert mark not in printed
        assert "-MARK" in printed


async def test_excluded_tool_calls_stay_out_of_approvals_and_prompts(runtime, cli):
    model = ScriptedModel([call("refund", cents=987654321), "Done."])
    clerk = covey.ModelAgent("clerk", tools=[refund])
    block = {"log_level": "detailed", "exclude": ["tool_calls"]}
    team = runtime(covey.Sequential("flow", agents=[clerk], audit=block), model=model)
    waiting = await team.run("flow", id="r")
    await team.approve(waiting.approvals[0].id, arguments={"cents": 987654322})

    printed = await cli("audit", "r")

    assert "98765432" not in printed
    assert "approval_answered" in printed


async def test_an_inner_exclusion_holds_wherever_the_result_goes(runtime, audit):
    hidden = {"exclude": ["agent_outputs"]}
    inner = covey.Sequential("inner", agents=[giving("a", "OUTPUT-MARK")], audit=hidden)
    outer = covey.Sequential("outer", agents=[inner, giving("b", "fine")], result="inner")
    await runtime(outer).run("outer", "Go.", id="r")

    entries = await audit("r")

    assert "OUTPUT-MARK" not in json.dumps(entries)
    assert only(entries, "agent_input", "outer/b") == {"prompt": "Go.", "withheld": ["context"]}
    assert only(entries, "agent_output", "outer/b") == {"result": "fine"}
    assert only(entries, "agent_output", "outer") == {"withheld": ["result"]}


async def test_the_nearest_block_applies_but_cannot_undo_an_exclusion(runtime, audit):
    wide = {"include": ["agent_inputs", "agent_outputs"]}
    narrow = {"include": ["decision_rationale"], "exclude": ["agent_inputs"]}
    inner = covey.Sequential("inner", agents=[giving("a", 1)], audit=wide)
    await runtime(covey.Sequential("outer", agents=[inner], audit=narrow)).run("outer", id="r")

    assert outline(await audit("r"))[1:-1] == [
        ("agent_output", "outer/inner/a"),
        ("agent_output", "outer/inner"),
    ]


@pytest.mark.parametrize(("exclude", "shown"), [([], ["approvals"]), (["approvals"], [])])
async def test_approvals_appear_unless_excluded(runtime, audit, exclude, shown):
    block = {"include": [], "exclude": exclude}
    await runtime(covey.Sequential("f", agents=["manual_review"], audit=block)).run("f", id="r")

    assert [each["category"] for each in await audit("r")] == ["run", *shown, "run"]


async def test_an_excluded_review_stays_out_of_the_results(runtime, cli):
    steps, block = ["manual_review", giving("a", 1)], {"exclude": ["approvals"]}
    team = runtime(covey.Sequential("f", agents=steps, result="manual_review", audit=block))
    waiting = await team.run("f", id="r")
    await team.approve(waiting.approvals[0].id, by="REVIEWER")

    assert "REVIEWER" not in await cli("audit", "r")


async def test_the_level_sets_how_much_content_shows(runtime, audit):
    agents = [giving("text", {"a": "x" * 600}), giving("many", [0] * 3000)]
    flow = covey.Sequential("f", agents=agents, audit={"log_level": "minimal"})
    await runtime(flow).run("f", files=[covey.File("a.txt", b"hello")], id="r")

    minimal = await audit("r")
    standard = await audit("r", "--log-level", "standard")
    detailed = await audit("r", "--log-level", "detailed")

    assert only(minimal, "agent_output", "f/text") == {}
    assert only(standard, "agent_output", "f/text") == {
        "result": {"a": "x" * 500 + "[cut: 100 more characters]"}
    }
    assert only(standard, "agent_output", "f/many")["result"].endswith(
        "0,0[cut: 2,001 more characters]"
    )
    assert only(detailed, "agent_output", "f/text") == {"result": {"a": "x" * 600}}
    assert only(detailed, "agent_input", "f") == {
        "files": [{"name": "a.txt", "media_type": "text/plain", "bytes": 5}]
    }


async def test_text_can_neither_drive_a_terminal_nor_forge_an_entry(runtime, cli):
    await runtime(giving("a", "\x1b[2J\x9b\nrun_ended")).run("a", "Hi.", id="r")

    printed = re.sub(r"\d{4}-\S+", "TIME", await cli("audit", "r"))

    assert printed.splitlines() == [
        "run r completed",
        "TIME  run_started  (a)",
        "TIME  agent_input  a (a)",
        '    prompt: "Hi."',
        "TIME  agent_output  a (a)",
        r'    result: "\u001b[2J\u009b\nrun_ended"',
        'TIME  run_ended  (a)  status="completed"',
    ]


@pytest.mark.slow
async def test_no_code_of_the_project_runs(runtime, cli, tmp_path):
    await runtime(giving("a", 1)).run("a", id="r")
    write_files(tmp_path, {"agents/bad.py": "open('ran', 'w').close()"})

    assert covey_command(tmp_path, "audit", "r").returncode == 0
    assert covey_command(tmp_path, "audit", "nope").returncode == 2
    assert not (tmp_path / "ran").exists()
