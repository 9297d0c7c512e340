from itertools import combinations
from xml.etree import ElementTree

import pytest
from ruamel.yaml import YAML

import covey
from covey.server.graph import svg
from covey.server.graph.layout import Link, lay_out
from covey.workflows.patterns import workflow_from

CASES = {
    # The nodes that were reached, and the labels of the arrows that were taken.
    "{agents: [a, {agent: a, name: again}, broken, b]}": ("w a again broken=failed", ""),
    "{agents: [broken, b], fallback: {agent_error: c}}": (
        "w broken=failed b agent_error c result",
        "",
    ),
    "{agents: [a, broken, b], fallback: {agent_error: manual_review}}": (
        "w a broken=failed agent_error manual_review=waiting",
        "",
    ),
    "{agents: [a, b, c], handoff_rules: {a_to_b: {skip_if: a.n == 1}}}": (
        "w a a_to_b c result",
        "skip if a.n == 1",
    ),
    """{pattern: conditional, initial: a, default: [c], routing_rules: [
        {condition: n > 5, path: [b, c]}, {condition: n > 0, path: [c]}, {condition: n, path: [c]}]}
    """: ("w a route c result", "n > 0"),
    """{pattern: conditional, initial: a, default: [b],
        routing_rules: [{condition: n > 5, path: [b]}]}""": (
        "w a route b result",
        "otherwise",
    ),
    "{pattern: parallel, branches: {one: a, two: manual_review}, aggregator: c}": (
        "w parallel a manual_review=waiting",
        "one, two",
    ),
    "{pattern: phases, phases: [{name: p, agents: [a]}, {name: q, agents: [b], approval: true}]}": (
        "w a start=waiting",
        "",
    ),
    "{pattern: loop, agents: [a], until: round == 2}": ("w up a done? result", "again, round == 2"),
    "{pattern: fan_out, items: '[1, 2]', agent: a}": ("w fan a merge result", "each of [1, 2]"),
    "{agents: [{pattern: sequential, name: in, agents: [a, b]}, a]}": ("w in a b a result", ""),
    "{pattern: hierarchical, supervisor: boss, teams: {t: {lead: a}, u: {lead: b}}}": (
        "w boss a result",
        "",
    ),
}


async def boss(task, ctx):
    await ctx.call("a")


@pytest.fixture
def graph(serve):
    async def of(keys):
        agents = [covey.agent(lambda: {"n": 1}, name=name) for name in "abc"]
        agents += [covey.agent(lambda: 1 / 0, name="broken"), boss]
        served = await serve(workflow_from("w", YAML(typ="safe").load(keys)), *agents)
        return await served.get(f"/runs/{(await served.run('w'))['run']}/graph")

    return of


@pytest.mark.parametrize("keys", CASES, ids=range(len(CASES)))
async def test_the_path_that_was_taken_is_marked(graph, keys):
    drawn = await graph(keys)

    reached = [
        node["label"].split()[0].rstrip(":")
        + f"={node['status']}" * (node["status"] not in ("completed", "passed"))
        for node in drawn["nodes"]
        if node["status"] != "idle"
    ]
    labels = [arrow["label"] for arrow in drawn["arrows"] if arrow["taken"] and arrow["label"]]
    assert (" ".join(reached), ", ".join(labels)) == CASES[keys]
    assert len(ElementTree.fromstring(svg(drawn)).findall(".//text")) >= len(drawn["nodes"])


async def test_names_stay_text_and_an_agent_has_no_graph(graph, serve):
    picture = svg(await graph("""{agents: [{agent: a, name: '"><script>'}]}"""))
    served = await serve()

    (node,) = ElementTree.fromstring(picture).findall(".//*[@data-step]")
    assert (node.get("data-step"), "<script" in picture) == ('w/"><script>', False)
    assert await served.get(f"/runs/{(await served.run('echo'))['run']}/graph") is None


def test_nothing_overlaps():
    sizes = {str(n): (40 + 30 * (n % 4), 30) for n in range(12)}
    links = [Link(str(n // 3), str(n), (90, 16)) for n in range(1, 12)] + [
        Link("11", "0", (50, 16))
    ]

    layout = lay_out(sizes, links)

    spots = {spot for route in layout.routes for spot in route}
    for a, b in combinations(spots, 2):
        apart = (
            abs(a.x - b.x) >= (a.width + b.width) / 2 or abs(a.y - b.y) >= (a.height + b.height) / 2
        )
        assert apart, (a, b)
    assert all(0 <= spot.x <= layout.width and 0 <= spot.y <= layout.height for spot in spots)
