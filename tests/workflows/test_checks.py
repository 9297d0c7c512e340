"""The check before a run refuses what cannot work, and nothing that can."""

import textwrap

import pytest

import covey
from tests.support import write_files
from tests.support.checks import check_project

OUTPUTS = {
    "intake": "{properties: {route: {}}}",
    "credit": "{properties: {score: {}, file: {$ref: '#/$defs/f'}}, "
    "$defs: {f: {properties: {age: {}}}}}",
    "quick": "{properties: {fast: {}}}",
    "loose": "{properties: {a: {}}, additionalProperties: {}}",
    "risk": "null",
}
CLOSED = "input_schema: {properties: {amount: {}}}"


def early(text, step):
    return (
        f'in "{text}": step "{step}" has not run by then. '
        f"Move it earlier, or write input.{step} for a field of the input."
    )


@pytest.fixture
def project(tmp_path):
    def write(own, others=""):
        files = {f"agents/{n}.md": f"---\noutput: {o}\n---\nWork." for n, o in OUTPUTS.items()}
        body = textwrap.indent(textwrap.dedent(own).strip(), "    ")
        files["workflows/w.yaml"] = f"orchestration:\n  w:\n{body}\n{others}"
        return write_files(tmp_path, files | {"covey.yaml": "model: ollama/m"})

    return write


@pytest.mark.parametrize(
    ("workflow", "line", "message"),
    [
        (
            "agents: [credit, risk]\nhandoff_rules:\n  credit_to_risk: {skip_if: credit.scor > 1}",
            5,
            'in "credit.scor > 1": the output of "credit" has no such field: '
            'unknown field "scor". Did you mean "score"?',
        ),
        (
            "agents:\n- credit\n- agent: risk\n  prompt: |\n    Look.\n    ${credit.file.aeg}",
            8,
            'in "credit.file.aeg": the output of "credit" has no such field: '
            'unknown field "aeg". Did you mean "age"?',
        ),
        (
            "agents: [credit]\nconditions:\n  low: credit.scor < 1\nreject_if: low",
            5,
            'in "credit.scor < 1": the output of "credit" has no such field: '
            'unknown field "scor". Did you mean "score"?',
        ),
        (
            "pattern: conditional\nconditions: {low: credit.score < 1}\n"
            "routing_rules:\n- {condition: not low, agents: [credit]}",
            6,
            early("not low", "credit"),
        ),
        (
            "agents:\n- {agent: credit, input: '${steps.risk}'}\n- risk",
            4,
            early("steps.risk", "risk"),
        ),
        (
            "pattern: parallel\nbranches:\n  a: credit\n"
            "  b: [{agent: risk, input: '${credit.score}'}]",
            6,
            early("credit.score", "credit"),
        ),
        (
            f"{CLOSED}\nagents: [{{agent: risk, prompt: '${{input.amont}}'}}]",
            4,
            'in "input.amont": the input has no such field: '
            'unknown field "amont". Did you mean "amount"?',
        ),
        (
            f"{CLOSED}\npattern: conditional\ninitial: intake\n"
            "routing_rules: [{condition: rout == 1, agents: [risk]}]",
            6,
            'in "rout == 1": unknown name "rout". Did you mean "route"?',
        ),
        (
            "agents: [credit, risk]\ncontext_passing:\n  credit_agent:\n    receives: [risk]",
            6,
            'receives: step "risk" has not run by then. Move it earlier.',
        ),
        (
            "agents:\n- {pattern: sequential, agents: [{agent: credit, receives: risk}]}\n- risk",
            4,
            'receives: step "risk" has not run by then. Move it earlier.',
        ),
        (
            "agents: [credit, {agent: risk, receives: credt_assessment}]",
            3,
            'receives: unknown step "credt". Did you mean "credit"?',
        ),
        ("description: w\nagents: [credit, w]", 4, "a cycle: w -> w. To repeat, use a loop."),
    ],
)
async def test_a_mistake_is_found_and_stops_the_run(project, workflow, line, message):
    folder = project(workflow)
    expected = f"workflows/w.yaml:{line}: {message}"
    assert [str(each) for each in await check_project(folder)] == [expected]
    async with covey.Runtime.load(folder) as runtime:
        with pytest.raises(covey.ConfigError) as caught:
            await runtime.run("w", input={})
    assert str(caught.value) == expected


def reads(expression, agent="risk"):
    return f'{{agent: {agent}, input: "${{{expression}}}"}}'


@pytest.mark.parametrize(
    "workflow",
    [
        f"agents: [loose, {reads('loose.anything')}]",
        f"agents: [risk, {reads('risk.anything.at_all', 'credit')}]",
        f"agents: [credit, {reads('amount + input.term')}]",
        f"agents: [credit, {reads('''('by' in credit) and credit.by''')}]",
        f"fallback: quick\nagents: [credit, {reads('credit.fast')}]",
        f"{CLOSED}\nagents: [intake, {reads('route == amount and prompt and steps')}]",
        f"{CLOSED}\nagents: [manual_review, {reads('manual_review.approved')}]",
        f"{CLOSED}\nagents: [credit, {{pattern: sequential, agents: [{reads('credit.score')}]}}]",
        f"{CLOSED}\nagents: [credit, inner]",
        f"{CLOSED}\nagents: [credit]\nfallback: inner",
        f"{CLOSED}\nagents: [risk]\nreject_if: verdict == 1 or result.x",
        f"{CLOSED}\npattern: loop\nagents: [{reads('round > 1 and credit.score')}, credit]",
        f"{CLOSED}\npattern: fan_out\nitems: amount\ntag: item.id\nagent: {reads('index')}",
        f"{CLOSED}\npattern: phases\nphases: [{{name: p, input: {{}}, agents: [{reads('b')}]}}]",
        f"pattern: parallel\nbranches: {{a: credit}}\naggregator: {reads('a.x + credit.score')}",
        f"""
        pattern: conditional
        conditions: {{big: amount > 1, huge: big and amount > 9}}
        routing_rules:
        - {{condition: huge, path: [credit, {reads("credit.score")}]}}
        default: [{{agent: quick, name: credit}}, {reads("credit.fast")}]
        """,
    ],
)
async def test_what_can_work_passes(project, workflow):
    inner = f"  inner: {{{CLOSED}, agents: [{reads('credit.score')}]}}" * ("inner" in workflow)
    assert await check_project(project(workflow, inner)) == []


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (f"[{reads('credit')}, credit]", early("credit", "credit")),
        (
            f"[credit, {reads('credt.score')}]",
            'in "credt.score": unknown name "credt". Did you mean "credit"?',
        ),
    ],
)
async def test_what_an_input_could_make_right_is_a_warning(project, steps, message):
    (found,) = await check_project(project(f"agents: {steps}"))
    assert (found.severity, found.message) == ("warning", message)


async def test_a_warning_stops_no_run(tmp_path):
    code = "import covey\n@covey.agent\ndef echo(task): return task.input"
    workflow = f"orchestration:\n  w: {{agents: [{reads('echo', 'echo')}]}}"
    write_files(tmp_path, {"agents/echoing.py": code, "workflows/w.yaml": workflow})
    async with covey.Runtime.load(tmp_path) as runtime:
        assert (await runtime.run("w", input={"echo": 3})).result == 3


async def test_a_cycle_is_reported_once_and_delegation_makes_none(project):
    folder = project("agents: [boss, b]", "  b: {agents: [c]}\n  c: {agents: [w]}")
    write_files(folder, {"agents/boss.md": "---\nagents: [b, boss]\n---\nLead."})
    (found,) = await check_project(folder)
    assert str(found) == "workflows/w.yaml:5: a cycle: w -> b -> c -> w. To repeat, use a loop."


ISOLATED = "{agent: risk, isolation: worktree}"


@pytest.mark.parametrize(
    ("workflow", "is_refused"),
    [
        (f"pattern: fan_out\nfan_in: vote\nagents: [quick, {ISOLATED}]", True),
        ("pattern: fan_out\nfan_in: consensus\nitems: files\nagent: fixer", True),
        ("pattern: parallel\nfan_in: first_success\nbranches: {a: quick, b: inner}", True),
        ("pattern: fan_out\nfan_in: first_success\nagents: [quick, lead]", True),
        ("pattern: fan_out\nagents: [fixer, inner]", False),
        (
            "pattern: parallel\nfan_in: vote\nbranches: {a: quick, b: risk}\naggregator: fixer",
            False,
        ),
    ],
)
async def test_parts_of_which_one_wins_cannot_have_worktrees(project, workflow, is_refused):
    folder = project(workflow, f"  inner:\n    agents: [{ISOLATED}]")
    files = {"agents/fixer.md": "isolation: worktree", "agents/lead.md": "agents: [fixer]"}
    write_files(folder, {name: f"---\n{keys}\n---\nWork." for name, keys in files.items()})
    found = [each for each in await check_project(folder) if each.severity == "error"]
    assert ["losers' changes" in each.message for each in found] == [True] * is_refused
