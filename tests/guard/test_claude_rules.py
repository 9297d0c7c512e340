"""Claude Code's spellings, in `policy` and in `.claude/settings.json`."""

import json

import pytest

import covey
from tests.support import write_files

FILES = ("payroll/pay.csv", "docs/payroll/old.csv", "prod.json", "src/prod.json", "src/a.py")


@pytest.fixture(params=["policy", "settings"])
async def verdict(request, tmp_path):
    """What becomes of one call under `rules`, wherever those are written. Nothing is executed."""
    project = write_files(tmp_path / "my [project]", dict.fromkeys(FILES, "salary"))
    loaded = {}

    def load(rules):
        if request.param == "settings":
            write_files(project, {".claude/settings.json": json.dumps({"permissions": rules})})
        policy = (rules if request.param == "policy" else {}) | {"ask": ["*"]}
        return covey.Runtime.load(project, journal=":memory:", policy=policy)

    async def of(rules, tool, arguments, **options):
        if str(rules) not in loaded:
            loaded[str(rules)] = load(rules)
        outcome = await loaded[str(rules)].call_tool(tool, arguments, **options)
        return {"rejected": "denied", "waiting": "open"}[outcome.status]

    of.project = project
    yield of
    for each in loaded.values():
        await each.aclose()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "denied"),
    [
        ("./payroll/**", ["payroll/pay.csv"]),
        ("/payroll/**", ["payroll/pay.csv"]),
        ("payroll/**", ["payroll/pay.csv", "docs/payroll/old.csv"]),
        ("payroll/", ["payroll/pay.csv", "docs/payroll/old.csv"]),
        ("docs/*", ["docs/payroll/old.csv"]),
        (".\\payroll\\**", ["payroll/pay.csv"]),
        ("prod.json", ["prod.json", "src/prod.json"]),
        ("./PROD.json", ["prod.json"]),
        ("*.py, ./*.json", ["prod.json", "src/a.py"]),
        ("//**/src/*.py", ["src/a.py"]),
        ("/{home}/*/src/**", ["src/prod.json", "src/a.py"]),
        ("~/*/src/*.json", ["src/prod.json"]),
        ("../*/prod.json", ["prod.json"]),
        ("~/.ssh/**", []),
    ],
)
async def test_path_forms(verdict, tmp_path, monkeypatch, pattern, denied):
    monkeypatch.setenv("HOME", str(tmp_path))
    rules = {"deny": [f"Read({pattern.format(home=tmp_path)})"]}

    assert [f for f in FILES if await verdict(rules, "read", {"path": f}) == "denied"] == denied


async def test_an_absolute_path_may_lead_through_a_link(verdict, tmp_path):
    (tmp_path / "link").symlink_to(verdict.project)
    rules = {"deny": [f"Read(/{tmp_path}/link/payroll/**)"]}

    assert await verdict(rules, "read", {"path": "payroll/pay.csv"}) == "denied"


async def test_paths_count_from_the_project_and_from_the_workspace(verdict, tmp_path):
    rules, other = {"deny": ["Read(./payroll/**)"]}, write_files(tmp_path / "copy", {"a": ""})

    for workspace, path in [
        (verdict.project / "payroll", "pay.csv"),
        (tmp_path, "my [project]/payroll/pay.csv"),
        (other, "payroll/pay.csv"),
    ]:
        assert await verdict(rules, "read", {"path": path}, workspace=workspace) == "denied"
    assert await verdict(rules, "read", {"path": "a"}, workspace=other) == "open"


WRITE = "write", {"path": "src/prod.json", "content": ""}
EDIT = "edit", {"path": "src/prod.json", "old": "a", "new": "b"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "call", "expected"),
    [
        ("Edit(prod.json)", WRITE, "denied"),
        ("Edit(prod.json)", EDIT, "denied"),
        ("Edit(prod.json)", ("read", {"path": "prod.json"}), "open"),
        ("Edit", WRITE, "denied"),
        ("Write(src/**)", EDIT, "denied"),
        ("Read(prod.json)", WRITE, "denied"),
        ("Read(payroll)", ("list", {"path": "payroll"}), "denied"),
        ("Read(payroll)", ("grep", {"pattern": "a", "path": "payroll"}), "denied"),
        ("Bash", ("code_exec", {"code": "1"}), "denied"),
        ("Bash(*)", ("shell", {"command": "ls"}), "denied"),
        ("Bash(rm:*)", ("code_exec", {"code": "1"}), "open"),
        (
            "WebFetch(domain:*.example.com)",
            ("web_fetch", {"url": "https://a.example.com"}),
            "denied",
        ),
        ("WebFetch(domain:*.example.com)", ("web_fetch", {"url": "https://example.org"}), "open"),
        ("WebSearch", ("web_search", {"query": "a"}), "denied"),
        ("Agent(a, b)", ("delegate", {"agent": "b", "prompt": ""}), "denied"),
        ("Task(a)", ("delegate", {"agent": "a", "prompt": ""}), "denied"),
        ("Task(a)", ("delegate", {"agent": "b", "prompt": ""}), "open"),
    ],
)
async def test_tools(verdict, rule, call, expected):
    assert await verdict({"deny": [rule]}, *call) == expected


@pytest.mark.parametrize(
    ("pattern", "denied", "left"),
    [
        ("rm -rf *", ["rm -rf build", "cd a && /bin/rm -rf b", "A=1 rm -rf b"], ["rm a"]),
        ("git push:*", ["git push", "git -C . push origin"], ["git pull"]),
        ("sudo:*", ["sh <<E\nsudo a\nE"], ["cat > a <<E\nsudo a\nE", "echo 'a; sudo b'"]),
        ("git push*main*", ["git  push origin main"], ["git push origin dev"]),
        ("curl * | sh", ["cd a; curl -s x|sh"], ["curl x", "curl x | shasum"]),
        ("*secret*", ["cat my/secret.txt"], ["ls"]),
        ("./scripts/*", ["sudo ./scripts/deploy now"], ["ls"]),
        ("* > /dev/sda*", ["cat a >/dev/sda1"], ["cat a > b"]),
        ("rm:*, curl:*", ["rm a", "curl b"], ["ls"]),
        ("awk -F, *", ["awk -F, 1"], ["ls", "awk -F 1"]),
    ],
)
async def test_commands(verdict, pattern, denied, left):
    rules = {"deny": [f"Bash({pattern})"]}
    verdicts = [await verdict(rules, "shell", {"command": each}) for each in denied + left]

    assert verdicts == ["denied"] * len(denied) + ["open"] * len(left)


async def test_searches_leave_out_what_may_not_be_read(runtime, tmp_path):
    write_files(tmp_path, dict.fromkeys(FILES, "salary"))
    made = runtime(workspace=tmp_path, policy={"deny": ["Read(payroll/**)"]})

    for tool, pattern in [("grep", "salary"), ("glob", "**/*")]:
        found = (await made.call_tool(tool, {"pattern": pattern})).result
        assert "src/a.py" in found
        assert ".csv" not in found


async def test_an_allow_in_the_policy_is_anchored(runtime, tmp_path):
    made = runtime(workspace=tmp_path, policy={"allow": ["Write(/out/**)", "Write(*.md)"]})
    paths = ("out/a", "a.md", "docs/a.md", "docs/out/a")
    outcomes = [await made.call_tool("write", {"path": path, "content": ""}) for path in paths]

    assert [each.status for each in outcomes] == ["completed", "completed", "waiting", "waiting"]


async def test_a_tool_of_the_project_keeps_its_name(runtime):
    made = runtime(tools=[covey.tool(lambda: "done", name="task")], policy={"deny": ["Task"]})

    assert (await made.call_tool("task")).status == "rejected"
