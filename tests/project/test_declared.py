"""Agents that `covey.yaml` declares."""

import json
import re
import subprocess
import sys

import pytest
from jsonschema import Draft7Validator

import covey
from covey.project.schemas import schema_of
from covey.project.source import parse_yaml
from covey.runtime.checks.doctor import examine
from tests.support import ROOT, covey_json, write_files

COUNT = {
    "covey.yaml": """
        agents:
          count:
            command: [python, agents/_count.py]
            description: Counts words.
            output: "shapes:Count"
            limits: {timeout: 60}
    """,
    "agents/_count.py": "print('{\"words\": %d}' % len(input().split()))",
    "shapes.py": """
        import pydantic

        class Count(pydantic.BaseModel):
            words: int
    """,
    "workflows/w.yaml": "orchestration: {w: {agents: [count]}}",
}


def fits(text):
    return Draft7Validator(schema_of("covey")).is_valid(parse_yaml(text, "file").value)


async def test_a_declared_agent_is_like_any_other(load):
    project = load(COUNT)

    assert (await project.run("count", "a b c")).result.words == 3
    assert (await project.run("w", "a b")).result == {"words": 2}
    assert [
        each["description"] for each in await project.agents() if each["kind"] == "command"
    ] == ["Counts words."]


async def test_agents_given_to_load_join_them(load):
    project = load(COUNT, agents={"hello": {"command": ["python", "-c", "print('hi')"]}})

    assert {"count", "hello"} <= {each["name"] for each in await project.agents()}


async def test_the_manuals_file_loads_and_fits_the_schema(load):
    page = (ROOT / "docs/adapters/endpoints.md").read_text()
    text = re.search(r"## Agents in covey.yaml\n+```yaml\n(.*?)```", page, re.S)[1]

    listed = await load({"covey.yaml": text}).agents()

    assert sorted(each["kind"] for each in listed) == ["a2a", "command", "http", "http", "mcp"]
    assert fits(text)


async def test_a_clash_with_a_file_withholds_both(refusal):
    files = {
        "covey.yaml": "agents:\n  b: {command: [x]}\n  a: {command: [x]}",
        "agents/a.md": "Help.",
    }

    assert await refusal(files) == (
        'agents/a.md:1: the agent "a" is also defined in covey.yaml:3. Rename one.'
    )


@pytest.mark.parametrize(
    ("entry", "said", "schema_sees_it"),
    [
        ("{htpp: 'http://h'}", 'Did you mean "http"?', True),
        ("{description: d}", "exactly one of", True),
        ("{mcp: a.b, command: [c]}", "exactly one of", True),
        ("{command: wc -w}", "a list of words", True),
        ("{command: {args: [a], send: xml}}", "agents.a.command.send: should be", True),
        ("{a2a: {timeout: 3}}", "agents.a.a2a.url: is required", True),
        ("{command: [a], on_interrupt: again}", "on_interrupt: should be", True),
        ("{http: example.com}", "should start with http", False),
        ("{mcp: search}", "server.tool", False),
        ("{http: {url: 'http://h', request: {q: {prompt}}}}", 'in quotes: "{prompt}"', False),
        ("{http: {url: 'http://h', request: ['{promt}']}}", 'Did you mean "prompt"?', False),
        ("{http: {url: 'http://h', method: GET, request: {}}}", "a GET has no body", False),
        ("{command: [a], output: 'nowhere:C'}", "cannot import nowhere", False),
    ],
)
async def test_a_mistake_is_reported_once_at_its_line(check, refusal, entry, said, schema_sees_it):
    text = f"agents:\n  sound: {{command: [x]}}\n  a: {entry}"
    files = {"covey.yaml": text, "workflows/w.yaml": "orchestration: {w: {agents: [a, sound]}}"}

    (line,) = await check(files)

    assert line.startswith("covey.yaml:3: error: ")
    assert said in line
    assert said in await refusal(files)
    assert fits(text) != schema_sees_it


def test_a_mistake_in_python_names_the_agent_and_no_value():
    with pytest.raises(covey.ConfigError) as caught:
        covey.Runtime({"a": {"http": {"url": "ftp://u:hunter2@h"}}})

    assert str(caught.value) == 'agent "a": http.url: should start with http:// or https://'


@pytest.mark.slow
async def test_check_and_doctor_cover_them(check, tmp_path):
    server = json.dumps(str(ROOT / "tests/tools/mcp_server.py"))
    text = f"""\
        agents:
          sum: {{mcp: t.add}}
          typo: {{mcp: t.addd}}
          web: {{http: "${{NO_SUCH_URL}}"}}
          gone: {{command: [./gone]}}
        mcp_servers: {{t: {{command: python, args: [{server}]}}}}
    """

    lines = await check({"covey.yaml": text})
    findings = await examine(write_files(tmp_path, {"covey.yaml": text}))

    assert lines[0] == 'covey.yaml:3: error: unknown tool "t.addd". Did you mean "t.add"?'
    assert lines[1].startswith("covey.yaml:4: warning: this agent needs NO_SUCH_URL")
    assert len(lines) == 2
    states = [each.state for each in findings if each.subject.startswith("agent ")]
    assert states == ["ok", "problem", "problem", "problem"]


@pytest.mark.slow
def test_reading_the_journal_runs_none_of_their_code(tmp_path):
    write_files(tmp_path, COUNT)
    outcome = covey_json(tmp_path, "run", "count", "a b")
    write_files(tmp_path, {"shapes.py": "open('imported', 'w')"})

    assert [each["run"] for each in covey_json(tmp_path, "runs")] == [outcome["run"]]
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_declaring_them_imports_no_client():
    code = (
        "import covey, sys\n"
        "covey.Runtime({k: {k: 'http://a.b'} for k in ('http', 'a2a', 'mcp')}).close()\n"
        "print(*sys.modules.keys() & {'aiohttp', 'httpx2', 'a2a', 'mcp', 'mcp_types'})"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


async def test_without_its_package_an_a2a_agent_says_what_to_install(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "a2a", None)

    outcome = await load({"covey.yaml": "agents: {a: {a2a: '${UNUSED}'}}"}).run("a")

    assert "needs the package a2a-sdk" in outcome.error.message
