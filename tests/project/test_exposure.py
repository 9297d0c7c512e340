"""`covey check` lists the untrusted sources and the effects that can meet in each agent."""

import json
import sys

import pytest

from covey.runtime.checks.project import inspecting
from covey.runtime.checks.tool_risks import Effect
from tests.guard.taint.test_sources import MCP_SERVER
from tests.support import write_files

CODE = """
    import covey

    @covey.tool(read_only=True, untrusted=True)
    def inbox() -> str: ...

    @covey.tool(targets=["to"])
    def send(to: str) -> None: ...

    @covey.tool
    def pay() -> None: ...
"""
HOOK = {"webhook": {"scheme": "standard", "secret_env": "HOOK"}}


def agent(tools, **keys):
    lines = [f"{key}: {json.dumps(value)}" for key, value in {"tools": tools, **keys}.items()]
    return "\n".join(["---", *lines, "---", "Work."])


READER, PAYER = agent(["inbox"]), agent(["pay"])
JUDGE = agent([], output={"enum": ["refund", "spam"]})


@pytest.fixture
def exposures(load, tmp_path_factory):
    """By agent, for a project that has no errors. `load` puts `sys.path` back."""

    async def find(agents, workflow=None, files=None, **settings):
        files = {"tools/own.py": CODE, "covey.yaml": json.dumps(settings), **(files or {})}
        files |= {f"agents/{name}.md": text for name, text in agents.items()}
        if workflow:
            files["workflows/flow.yaml"] = json.dumps({"orchestration": {"flow": workflow}})
        async with inspecting(write_files(tmp_path_factory.mktemp("checked"), files)) as inspection:
            assert [each for each in inspection.findings() if each.severity == "error"] == []
            return {each.agent: each for each in await inspection.exposures()}

    return find


def sources(found):
    return {name: [*each.sources] for name, each in found.items()}


async def test_only_an_agent_with_a_source_and_an_effect_that_asks_is_listed(exposures):
    quiet = ["web_fetch", "write", "edit", "memory_put", "blackboard_write", "todowrite"]
    both = agent([*quiet, "inbox", "provider.web_search", "send", "pay"])
    found = await exposures({"both": both, "quiet": agent(quiet), "payer": PAYER})
    assert sources(found) == {"both": ["inbox", "provider.web_search", "web_fetch"]}
    assert found["both"].effects == (Effect("send", ("to",)), Effect("pay"))


@pytest.mark.parametrize(
    ("policy", "effects"),
    [
        ({"allow": ["pay"]}, [Effect("pay", (), ("pay",), asks=False)]),
        ({"allow": ["pay"], "ask": ["pay"]}, [Effect("pay")]),
        ({"allow": ["pay(small)"]}, [Effect("pay")]),
        ({"deny": ["pay"]}, []),
        ({"deny": ["inbox"]}, []),
        ({"trusted": ["inbox"]}, []),
        ({"trusted": ["inbox"], "untrusted": ["inbox"]}, [Effect("pay")]),
    ],
)
async def test_the_policy_counts(exposures, policy, effects):
    found = await exposures({"a": agent(["inbox", "pay"])}, policy=policy)
    assert [effect for each in found.values() for effect in each.effects] == effects


async def test_rules_on_some_calls_of_a_tool(exposures):
    policy = {
        "untrusted": ["read(mail/**)"],
        "trusted": ["web_fetch(docs.example.com)"],
        "allow": ["shell(git *)"],
        "sandbox": {"network": True},
    }
    agents = {"a": agent(["grep", "web_fetch", "pay"]), "b": agent(["shell"])}
    found = await exposures(agents | {"c": agent(["write", "pay"])}, policy=policy)
    assert sources(found) == {"a": ["read(mail/**)", "web_fetch"], "b": ["read(mail/**)", "shell"]}
    assert found["b"].effects == (Effect("shell", (), ("shell(git *)",)),)


@pytest.mark.parametrize("key", ["agents", "handoffs"])
async def test_sources_go_down_and_up_but_not_to_another_caller(exposures, key):
    agents = {
        "reader": READER,
        "payer": PAYER,
        "lead": agent(["pay"], **{key: ["reader", "payer"]}),
    }
    found = await exposures(agents | {"bystander": agent(["pay"], **{key: ["payer"]})})
    assert sources(found) == {"lead": ["inbox"], "payer": ["inbox"]}


async def test_a_delegate_that_returns_a_choice_exposes_nobody(exposures):
    output = {"type": "object", "properties": {"spam": {"type": "boolean"}}}
    agents = {"lead": agent(["pay"], agents=["judge"])}
    assert await exposures(agents | {"judge": agent(["inbox"], output=output)}) == {}
    output["properties"]["why"] = {"type": "string"}
    assert [*await exposures(agents | {"judge": agent(["inbox"], output=output)})] == ["lead"]


@pytest.mark.parametrize(
    ("workflow", "is_exposed"),
    [
        ({"agents": ["reader", "payer"]}, True),
        ({"agents": ["payer", "reader"]}, False),
        ({"agents": ["reader", "judge", "payer"]}, True),
        ({"agents": ["reader", "judge", {"agent": "payer", "receives": ["judge"]}]}, False),
        ({"agents": ["reader", "writer", {"agent": "payer", "receives": ["writer"]}]}, True),
        ({"agents": ["reader", {"agent": "payer", "receives": [], "prompt": "${reader}"}]}, True),
        ({"agents": ["reader", {"pattern": "sequential", "name": "x", "agents": ["payer"]}]}, True),
        ({"agents": ["reader"], "fallback": "payer"}, True),
        ({"pattern": "loop", "agents": ["payer", "reader"]}, True),
        ({"pattern": "parallel", "branches": {"a": "reader", "b": "payer"}}, False),
        ({"pattern": "parallel", "branches": {"a": "reader"}, "aggregator": "payer"}, True),
        ({"pattern": "supervisor", "workers": ["read*", "pay*"]}, True),
        (
            {"pattern": "hierarchical", "supervisor": "payer", "teams": {"t": {"lead": "reader"}}},
            True,
        ),
    ],
)
async def test_a_workflows_step_has_the_sources_of_what_it_gets(exposures, workflow, is_exposed):
    agents = {"reader": READER, "payer": PAYER, "judge": JUDGE, "writer": agent([])}
    assert ("payer" in await exposures(agents, workflow)) == is_exposed


async def test_webhooks_but_not_schedules(exposures):
    triggers = {
        "order": HOOK | {"run": "first"},
        "paid": HOOK | {"signal": {"run": "r", "name": "payment"}},
        "nightly": {"cron": "0 2 * * *", "run": "early"},
    }
    workflow = {"agents": ["early", {"wait_for": "payment"}, "late"]}
    agents = dict.fromkeys(("first", "early", "late"), PAYER)
    found = await exposures(agents, workflow, triggers=triggers)
    assert sources(found) == {"first": ["webhook(order)"], "late": ["webhook(paid)"]}


async def test_remote_function_and_browser_agents(exposures):
    code = """
        import covey
        from covey.adapters import BrowserAgent, HttpAgent

        partner, friend = HttpAgent(url="https://a.example"), HttpAgent(url="https://b.example")
        surfer = BrowserAgent()

        @covey.agent
        def book(task): ...
    """
    policy = {"trusted": ["delegate(friend)"], "allow": ["delegate(partner)"]}
    agents = {
        "a": agent([], agents=["partner", "book"]),
        "b": agent([], agents=["friend", "book"]),
    }
    found = await exposures(agents, files={"agents/others.py": code}, policy=policy)
    assert ([*found], found["a"].sources) == (["a", "surfer"], ("partner",))
    asking = {each.name: each.asks for each in found["a"].effects}
    assert asking == {"delegate(partner)": False, "delegate(book)": True}
    clicks = [each.name for each in found["surfer"].effects]
    assert clicks == ["browser.click", "browser.fill", "browser.press"]


@pytest.mark.slow
async def test_mcp_tools(exposures):
    server = {"command": sys.executable, "args": ["server.py"]}
    servers = {"wiki": server, "own": server | {"trusted": True}, "down": {"command": "no-such"}}
    agents = {"a": agent(["wiki", "own.*", "down.*", "pay"])}
    found = await exposures(agents, files={"server.py": MCP_SERVER}, mcp_servers=servers)
    assert sources(found) == {"a": ["wiki.open"]}


async def test_an_untrusted_rule_that_matches_no_tool_is_located(check):
    lines = await check({"covey.yaml": "policy:\n  untrusted:\n  - read(inbox/**)\n  - raed"})
    error = 'error: policy.untrusted: "raed" matches no tool. Did you mean "read"?'
    assert lines == [f"covey.yaml:4: {error}"]
