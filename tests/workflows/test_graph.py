import re

import pytest

import covey
from covey.runtime.inventory import draw
from covey.runtime.runtime import manager_of
from tests.support import write_files

WORKFLOWS = """
orchestration:
  steps:
    agents: [a, {agent: b, name: second}, manual_review]
    handoff_rules: {a_to_second: {proceed_if: a.x == 1, skip_if: a.x == 2, fallback_if: a.x == 3}}
    fallback: {agent_error: escalate, agent_timeout: skip_agent}
    escalation_path: [c]
    reject_if: bad
  branches: {pattern: parallel, branches: {one: [a, b], two: c}, aggregator: d, fan_in: vote}
  routes:
    pattern: conditional
    initial: a
    routing_rules: [{condition: a.x > 1, path: [b]}]
    default: []
  teams:
    pattern: hierarchical
    supervisor: a
    teams: {crew: {lead: b, members: [c]}}
    escalation_path: [d, supervisor, manual_review]
  stages:
    pattern: phases
    phases:
      - {name: one, agents: [a, b], parallel: true, approval: after}
      - {name: two, agents: [c], approval: before}
  each: {pattern: fan_out, items: rows, agent: a, concurrency: 3}
  again: {pattern: loop, agents: [a, b], until: b.ok}
  sure: {pattern: confidence_filter, agents: [a], rescorer: b}
  shares: {pattern: split, variants: {a: 3, b: 1}}
  nested: {agents: [{pattern: sequential, name: inner, agents: [nested]}, shares]}
  waits:
    agents:
      - {sleep: 90}
      - {sleep_until: "2027-01-31T09:00:00Z"}
      - {wait_for: paid}
      - {wait_for: signed, timeout: 3d, name: contract}
  odd:
    pattern: conditional
    routing_rules:
      - {condition: "x == '\\"]|<b>#1;`'", agents: [end, "direction LR", "%%{init}%%", _é_]}
"""


@pytest.fixture
async def chart(tmp_path):
    files = {
        "workflows/w.yaml": WORKFLOWS,
        "agents/lead.md": "---\nagents: [help*]\n---\nLead.",
        "agents/helper.md": "---\nagents: [lead]\n---\nHelp.",
        "agents/alone.md": "---\ntools: read\n---\nRead.",
    }
    async with covey.Runtime.load(write_files(tmp_path, files)) as runtime:
        host = (await manager_of(runtime)).services
        yield lambda name: draw(host, name)


def arrows(chart):
    """With labels in the place of ids."""
    labels = dict(re.findall(r'^ +(?:subgraph )?(n\d+) ?[\[({>]+"(.*)"', chart, re.MULTILINE))
    found = re.findall(r'(n\d+) (-\.?->)(?:\|"(.*)"\|)? (n\d+)', chart)
    return "; ".join(
        f"{labels[a]} {how}{f'|{on}|' * bool(on)} {labels[b]}" for a, how, on, b in found
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "steps",
            "steps --> a; a --> a_to_second; a_to_second -->|a.x == 1| second: b; "
            "second: b --> manual_review; a_to_second -->|skip if a.x == 2| manual_review; "
            "manual_review --> reject_if; reject_if -->|bad| rejected; "
            "a_to_second -.->|a.x == 3| agent_error; a_to_second -.->|not (a.x == 1)| agent_error; "
            "agent_timeout -.-> skip_agent; agent_error -.-> c; c -.->|escalate| manual_review; "
            "reject_if -->|otherwise| result",
        ),
        (
            "branches",
            "branches --> parallel; parallel -->|one| a; a --> b; parallel -->|two| c; "
            "b --> vote; c --> vote; vote --> d; d --> result",
        ),
        (
            "routes",
            "routes --> a; a --> route; route -->|a.x #gt; 1| b; b --> result; "
            "route -->|otherwise| result",
        ),
        (
            "teams",
            "teams --> a; b -.-> c; a -.-> b; b -.->|escalate| d; d -.->|escalate| a; "
            "a -.->|escalate| manual_review; a --> result",
        ),
        (
            "stages",
            "stages --> a; stages --> b; a --> accept one?; b --> accept one?; "
            "accept one? -->|approved| start two?; start two? -->|approved| c; c --> result",
        ),
        (
            "each",
            "each --> fan out, 3 at a time; fan out, 3 at a time -->|each of rows| a; "
            "a --> merge; merge --> result",
        ),
        (
            "again",
            "again --> up to 3 rounds; up to 3 rounds --> a; a --> b; b --> done?; "
            "done? -->|again| up to 3 rounds; done? -->|b.ok| result",
        ),
        (
            "sure",
            "sure --> find; find --> a; a --> highest confidence; "
            "highest confidence -->|#lt; 0.7| b; highest confidence -->|#gt;= 0.7| result; "
            "b --> result",
        ),
        (
            "odd",
            "odd --> route; route -->|x == '#quot;#93;#124;#lt;b#gt;#35;1#59;#96;'| end; "
            "end --> direction#32;LR; direction#32;LR --> #37;%#123;init#125;#37;%; "
            "#37;%#123;init#125;#37;% --> #95;é#95;; #95;é#95; --> result",
        ),
        ("lead", "lead -.-> helper; helper -.-> lead"),
        ("alone", ""),
    ],
)
async def test_arrows(chart, name, expected):
    assert arrows(chart(name)) == expected


async def test_nested_workflows_are_subgraphs_and_a_cycle_ends(chart):
    assert chart("nested").splitlines() == [
        "flowchart TD",
        '  n1(["nested"])',
        '  subgraph n2 ["inner"]',
        '    n3[["nested"]]',
        "  end",
        '  subgraph n4 ["shares"]',
        '    n5{"split"}',
        '    n6["a"]',
        '    n7["b"]',
        "  end",
        '  n8(["result"])',
        "  n1 --> n2",
        '  n5 -->|"75%"| n6',
        '  n5 -->|"25%"| n7',
        "  n2 --> n4",
        "  n4 --> n8",
    ]


async def test_a_wait_says_what_it_is_for(chart):
    labels = re.findall(r'\(\["(.*)"\]\)', chart("waits").replace("#58;", ":"))

    assert labels[1:-1] == [
        "sleep 90s",
        "sleep until 2027-01-31T09:00:00Z",
        "wait for paid",
        "contract: wait for signed, up to 3d",
    ]
