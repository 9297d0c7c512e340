import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.tools.harness import FILE_TOOLS, workbench


@covey.tool
def refund(cents: int) -> str:
    return "refunded"


@covey.tool(approval=lambda cents: cents > 100)
def pay(cents: int) -> str:
    return "paid"


@covey.agent
def scout(task) -> str:
    return "scouted"


@pytest.fixture
def bench(tmp_path):
    return workbench(tmp_path)


def clerk():
    return covey.ModelAgent("clerk", tools=[refund, pay, "delegate", *FILE_TOOLS])


async def fate(bench, wanted, *, project=False, yes=False, **policy):
    """What becomes of one call: it ran, it asks, or it is denied."""
    model = ScriptedModel([wanted, "done"])
    options = {"model": model, "journal": ":memory:", "policy": policy, "yes": yes}
    if project:
        runtime = covey.Runtime.load(bench.folder, **options)
    else:
        runtime = covey.Runtime(workspace=bench.folder, **options)
    async with runtime:
        runtime.add(clerk())
        runtime.add(scout)
        outcome = await runtime.run("clerk", "go")
    if outcome.status == "waiting":
        return "asks"
    result = model.requests[-1].messages[-1]
    if "denied by the policy" in result.text:
        return "denied"
    return result.text if result.is_error else "ran"


def write(path):
    return call("write", path=path, content="x")


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, "ran"),
        ({"allow": ["refund"], "ask": ["ref*"]}, "asks"),
        ({"allow": ["refund"], "ask": ["refund"], "deny": ["*"]}, "denied"),
        ({"deny": ["Refund"]}, "denied"),
        ({"deny": ["write", "shell"]}, "ran"),
        ({"ask": ["refund(small)"]}, "asks"),
        ({"deny": ["refund(small)"]}, "denied"),
    ],
)
async def test_deny_beats_ask_beats_allow(bench, policy, expected):
    assert await fate(bench, call("refund", cents=1), **policy) == expected


async def test_without_a_rule_the_tool_decides(bench):
    assert await fate(bench, call("pay", cents=5)) == "ran"
    assert await fate(bench, call("pay", cents=500)) == "asks"
    assert await fate(bench, call("pay", cents=500), allow=["pay"]) == "ran"
    assert await fate(bench, call("pay", cents=500), allow=["pay(*)"]) == "asks"
    assert await fate(bench, write("a")) == "asks"


async def test_yes_answers_a_question_but_lifts_no_deny(bench):
    assert await fate(bench, write("a"), yes=True) == "ran"
    assert await fate(bench, write("b"), yes=True, deny=["write"]) == "denied"
    assert not (bench.folder / "b").exists()


async def test_nobody_is_asked_about_bad_arguments(bench):
    assert "bad arguments" in await fate(bench, call("refund", cents="x"), ask=["refund"])
    assert await fate(bench, call("refund", cents="x"), deny=["refund"]) == "denied"


@pytest.mark.parametrize(
    ("rule", "path", "expected"),
    [
        ("write(out/**)", "out/a/b.txt", "ran"),
        ("write(./out)", "out/a/b.txt", "ran"),
        ("write(out/*)", "out/b.txt", "ran"),
        ("write(**/*.{md,txt})", "b.txt", "ran"),
        ("write(out/*)", "out/a/b.txt", "asks"),
        ("write(out/**)", "outer/b.txt", "asks"),
        ("write(out/**)", "out/../b.txt", "asks"),
        ("write(out/**)", "out/link/b.txt", "asks"),
    ],
)
async def test_a_path_rule_sees_where_the_path_really_leads(bench, rule, path, expected):
    bench.put({"out/keep": "", "src/keep": ""})
    (bench.folder / "out/link").symlink_to("../src")
    assert await fate(bench, write(path), allow=[rule]) == expected


async def test_a_deny_holds_under_any_name_for_the_file(bench):
    bench.put({"hr/pay.txt": "x", "data/b.txt": "x"})
    (bench.folder / "alias").symlink_to("hr")
    (bench.folder / "hr/link").symlink_to("../data")
    for path in ("HR/pay.txt", "alias/pay.txt", "data/../hr/pay.txt", "hr/link/b.txt", "hr/a\nb"):
        assert await fate(bench, call("read", path=path), deny=["read(hr/**)"]) == "denied"


async def test_write_rules_and_read_restrictions_cover_edit(bench):
    bench.put({"out/a": "1"})
    edit = call("edit", path="out/a", old="1", new="11")
    assert await fate(bench, edit, allow=["read"]) == "asks"
    assert await fate(bench, edit, allow=["edit"], deny=["write(out/**)"]) == "denied"
    assert await fate(bench, edit, allow=["edit"], deny=["read(out/**)"]) == "denied"
    assert await fate(bench, edit, allow=["write(out/**)"]) == "ran"


@pytest.mark.parametrize("verdict", ["ask", "deny"])
async def test_grep_does_not_get_round_a_rule_on_reading(bench, verdict):
    bench.put({"hr/pay.txt": "salary 9", "open.txt": "salary bands"})
    (bench.folder / "alias").symlink_to("hr/pay.txt")
    bench.options["policy"] = {verdict: ["read(hr/**)"]}
    assert await bench.ok("grep", pattern="salary") == (
        "open.txt:1:salary bands\n[left out paths that the policy restricts: 2]"
    )
    for path in ("hr", "hr/pay.txt", "alias"):
        assert "salary" not in await bench.ok("grep", pattern="salary", path=path)


async def test_a_rule_on_a_search_holds_when_it_starts_higher_up(bench):
    bench.put({"hr/pay.txt": "salary"})
    bench.options["policy"] = {"ask": ["glob(hr/**)"]}
    assert "pay.txt" not in await bench.ok("glob", pattern="**")
    assert await bench.ok("glob", pattern="*", path="hr") == "hr/pay.txt"


async def test_a_delegate_rule_names_the_agent(bench):
    wanted = call("delegate", agent="scout", prompt="look")
    assert await fate(bench, wanted, deny=["delegate(sc*)"]) == "denied"
    assert await fate(bench, wanted, deny=["delegate(other)"]) == "ran"


@pytest.mark.parametrize(
    "path",
    ["covey.yaml", ".mcp.json", "Agents/a.md", ".claude/agents/a.md", "tools/a.py", ".git/config"],
)
async def test_the_project_s_own_files_take_a_person(bench, path):
    broad = ["write", "write(**)", "write(**/*.*)", "write(.)"]
    assert await fate(bench, write(path), project=True, yes=True, allow=broad) == "asks"
    assert not (bench.folder / path).exists()
    assert await fate(bench, write(path), project=True, allow=[f"write({path})"]) == "ran"


async def test_they_take_a_person_through_a_link_too(bench):
    bench.put({"shared/keep": ""})
    (bench.folder / "workflows").symlink_to("shared")
    assert await fate(bench, write("shared/a.yaml"), project=True, yes=True) == "asks"


async def test_top_level_modules_count_once_the_project_runs_python(bench):
    assert await fate(bench, write("hello.py"), project=True, yes=True) == "ran"
    bench.put({"tools/none.py": ""})
    for path in ("hello.py", "package/__init__.py"):
        assert await fate(bench, write(path), project=True, yes=True) == "asks"
    assert await fate(bench, write("out/hello.py"), project=True, yes=True) == "ran"


async def test_top_level_modules_count_while_the_project_is_importable(bench, monkeypatch):
    monkeypatch.syspath_prepend(bench.folder)
    assert await fate(bench, write("hello.py"), project=True, yes=True) == "asks"


async def test_the_question_names_who_wants_what_and_an_answer_lets_it_run(bench):
    model = ScriptedModel([write("out/../a.txt"), "done"])
    options = {"journal": ":memory:", "workspace": bench.folder}
    async with covey.Runtime(agents=[clerk()], model=model, **options) as runtime:
        [approval] = (await runtime.run("clerk", "go")).approvals
        assert approval.question == "Let clerk call write on a.txt?"
        await runtime.approve(approval.id)
    assert (bench.folder / "a.txt").read_text() == "x"


@pytest.mark.parametrize(
    "rule",
    ["", "write(", "write()", "read, write", "(x)", "read(/x/**)", "read(../x)", r"read(a\b)"],
)
def test_a_malformed_rule_is_a_mistake_in_the_settings(rule):
    with pytest.raises(covey.ConfigError, match=r"deny\.0.*such as"):
        covey.Runtime(journal=":memory:", policy={"deny": [rule]})
