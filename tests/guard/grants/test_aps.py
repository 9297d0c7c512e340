import asyncio
import hashlib
import json
import sys
import time
from base64 import b64decode
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

import covey
from covey import aps
from tests.support import covey_json, write_files

KEYS = {name: aps.key_pair() for name in ("root", "lead", "stranger")}
LOCAL = {"keys": {name: KEYS[name].public for name in ("root", "lead")}, "roots": ["root"]}
RESOURCES = {"FILE_SYSTEM": {"risk": 0.1}, "NETWORK": {"risk": 0.1}}
WHY = "I need to read reports/q3.csv in order to answer the question about last quarter's sales"
SOON = int(time.time()) + 3600
FOREIGN = {
    "delegator": "root-orchestrator",
    "delegatee": "sub-agent-7",
    "scope": ["file:read", "net:fetch"],
    "currentDepth": 1,
    "maxDepth": 3,
    "signature": "good",
}


def signed(after=(), by=None, **changes):
    link = {"delegator": "root", "delegatee": "worker", "scope": ["file:read"]}
    link |= {"current_depth": 1, "max_depth": 3} | changes
    return aps.sign(link, KEYS[by or link["delegator"]].private, after=after)


def two_links(**changes):
    first = signed(delegatee="lead", scope=["file:*", "net:fetch"], expires_at=SOON)
    return signed(first, **{"delegator": "lead", "current_depth": 2, "expires_at": SOON} | changes)


def touching(scope):
    resource = "FILE_SYSTEM" + f":{scope}" * bool(scope)
    return covey.tool(lambda: "done", name=scope or "anything", resource=resource)


@covey.agent
async def worker(task, ctx):
    """Does each of ["ask", resource, scope] and ["use", tool], and says how it went."""
    said = []
    for verb, *what in task.input:
        try:
            if verb == "ask":
                await ctx.request_access(what[0], WHY, what[1])
            else:
                await (ctx.call_tool(what[0]) if verb == "use" else ctx.deps())
            said.append("ok")
        except covey.Rejected as error:
            said.append(str(error))
    return said


@pytest.fixture
def guarded(runtime):
    def make(resources=RESOURCES, mcp_servers=None, limits=None, **settings):
        guardian = {"resources": resources, "aps": settings, "default_trust": 1}
        tools = [touching(scope) for scope in ("read", "write", None)]
        return runtime(
            worker, tools=tools, guardian=guardian, mcp_servers=mcp_servers, limits=limits
        )

    return make


async def tries(team, *steps, deps=None):
    outcome = await team.run("worker", input=[step.split() for step in steps], deps=deps)
    assert outcome.status == "completed", outcome.error
    return outcome.result


async def test_a_link_in_camel_case_gives_trust_resources_and_namespaces(guarded):
    (link,) = aps.sign(FOREIGN | {"delegator": "root"}, KEYS["root"].private)
    given = FOREIGN | {"delegator": "root", "signature": link["signature"]}

    delegation = await guarded(**LOCAL).trust(given)

    assert (delegation.agent, delegation.trust) == ("sub-agent-7", 0.693)
    assert delegation.resources == ("FILE_SYSTEM", "NETWORK")
    assert delegation.namespaces == ("file:", "net:")
    assert not delegation.expired


async def test_trust_falls_with_depth_as_the_settings_say(guarded):
    assert (await guarded(**LOCAL).trust(two_links())).trust == 0.587
    assert (await guarded(**LOCAL, base_trust=1, depth_decay=0.9).trust(two_links())).trust == 0.4


def test_the_signed_bytes_are_the_documented_ones():
    first = signed(delegatee="lead", scope=["file:*", "caf\xe9:x"], expires_at=1900000000)
    chain = signed(first, delegator="lead", current_depth=2, expires_at="2030-01-01T00:00:00Z")
    one = rb'["covey-aps-1","root","lead",["file:*","caf\u00e9:x"],1,3,1900000000,null]'
    two = b'["covey-aps-1","lead","worker",["file:read"],2,3,"2030-01-01T00:00:00Z","%s"]'

    messages = [one, two % hashlib.sha256(one).hexdigest().encode()]

    for link, message in zip(chain, messages, strict=True):
        key = Ed25519PublicKey.from_public_bytes(b64decode(KEYS[link["delegator"]].public))
        key.verify(b64decode(link["signature"]), message)


def test_a_private_key_is_never_shown():
    assert KEYS["root"].private not in repr(KEYS["root"])
    with pytest.raises(covey.ConfigError, match="32 bytes in base64") as caught:
        aps.sign(FOREIGN, "hunter2")
    assert "hunter2" not in str(caught.value)


BAD_CHAINS = {
    "its delegator should be lead": two_links(delegator="root"),
    "its depth should be 2": two_links(current_depth=1),
    "depth of 2 is past max_depth 1": two_links(max_depth=1),
    "max_depth cannot grow past 3": two_links(max_depth=30),
    "must expire by": two_links(expires_at=SOON + 1),
    "must expire by .*, as the link before": two_links(expires_at=None),
    "lead does not hold db:read": two_links(scope=["file:read", "db:read"]),
    r"lead does not hold net:\*": two_links(scope=["net:*"]),
    "link 1, lead to worker: lead is not a root": two_links()[1],
    "stranger is not a root": signed(delegator="stranger", current_depth=2),
    "link 1, root to worker: its signature is not by root": signed(by="stranger"),
    "link 2, lead to worker: its signature is not by lead": two_links(by="root"),
    "stranger has no public key": signed(
        signed(delegatee="stranger"), delegator="stranger", current_depth=2
    ),
    "the chain has changed": [*signed(delegatee="lead", scope=["file:*"]), two_links()[1]],
    "has expired": signed(expires_at="2020-01-01T00:00:00+02:00"),
    "whole seconds": signed()[0] | {"expires_at": SOON * 1000},
    "a time such as": signed()[0] | {"expires_at": "2030-01-01"},
    "written as file:read": signed()[0] | {"scope": ["*"]},
    'unknown key "expires"': signed()[0] | {"expires": 1},
    "signature: String should have": signed()[0] | {"signature": ""},
    "max_depth: should be greater": signed()[0] | {"max_depth": 0},
    "one link, or a list": [],
    "a list of links": "chain.json",
    "link 1: should be a mapping": [7],
}


@pytest.mark.parametrize("problem", BAD_CHAINS)
async def test_a_bad_chain_is_refused_with_its_reason(guarded, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        await guarded(**LOCAL).trust(BAD_CHAINS[problem])


@pytest.mark.parametrize(
    "change",
    [
        {"delegator": "lead"},
        {"delegatee": "other"},
        {"scope": ["file:write"]},
        {"current_depth": 0},
        {"max_depth": 4},
        {"expires_at": SOON + 1},
        {"expires_at": None},
        {"signature": "not base64 \xe9"},
    ],
    ids=" ".join,  # Not the values: each worker must collect the same ids, whatever the time.
)
async def test_the_signature_covers_every_field(guarded, change):
    team = guarded(
        keys=dict.fromkeys(["root", "lead"], KEYS["root"].public), roots=["root", "lead"]
    )

    with pytest.raises(covey.ConfigError, match="its signature is not by"):
        await team.trust(signed(expires_at=SOON)[0] | change)


async def test_a_scope_gives_only_its_own_action(guarded):
    team = guarded(**LOCAL)
    await team.trust(two_links())

    said = await tries(
        team,
        *("ask FILE_SYSTEM read", "use read"),
        *("ask FILE_SYSTEM write", "ask FILE_SYSTEM *", "use write", "use anything"),
        "ask NETWORK fetch",
    )

    only = 'the delegation to worker covers FILE_SYSTEM for "read", not for '
    assert said == [
        *("ok", "ok"),
        *(only + rest for rest in ('"write"', '"*"', '"write"', "a tool that names no scope")),
        "the delegation to worker does not cover NETWORK",
    ]


@pytest.mark.parametrize("scope", [["file:*"], ["file:read", "file:write"]])
async def test_every_scope_of_a_resource_opens_the_tools_that_name_none(guarded, scope):
    team = guarded({"FILE_SYSTEM": {"scopes": ["read", "write"]}}, **LOCAL)
    await team.trust(signed(scope=scope))

    assert await tries(team, "ask FILE_SYSTEM write", "use write", "use anything") == ["ok"] * 3


async def test_a_grant_narrows_with_the_delegation(guarded):
    team = guarded(**LOCAL)
    steps = ("ask FILE_SYSTEM *", "use write", "meanwhile", "use read", "use write")

    said = await tries(team, *steps, deps=lambda: team.trust(signed()))

    assert said[:4] == ["ok"] * 4
    assert said[4].endswith('not for "write"')


async def test_a_grant_ends_with_the_delegation(guarded):
    team = guarded(**LOCAL)
    delegation = await team.trust(signed(expires_at=SOON))

    with pytest.MonkeyPatch.context() as patch:

        async def an_hour_passes():
            patch.setattr(time, "time", lambda: SOON)

        steps = ("ask FILE_SYSTEM read", "meanwhile", "use read")
        said = await tries(team, *steps, deps=an_hour_passes)
        assert delegation.expired

    assert said == ["ok", "ok", "the delegation to worker has expired"]


async def test_a_chain_replaces_the_agents_own_trust(guarded):
    team = guarded({"FILE_SYSTEM": {"min_trust": 0.6}}, **LOCAL)

    await team.trust(signed())
    assert await tries(team, "ask FILE_SYSTEM read") == ["ok"]
    await team.trust(two_links())
    assert "a trust of 0.587" in (await tries(team, "ask FILE_SYSTEM read"))[0]


async def test_the_mapping_of_scopes_can_be_changed(guarded):
    scopes = {
        "file": {"resources": ["DISK"], "namespaces": ["docs/"]},
        "db:export": {"resources": ["DATABASE:read", "DISK:write"], "namespaces": []},
    }
    team = guarded(**LOCAL, scopes=scopes)

    given = await team.trust(signed(scope=["file:read", "db:export", "net:fetch", "task:claim"]))

    assert given.resources == ("DISK", "DATABASE", "NETWORK")
    assert given.namespaces == ("docs/", "net:", "task:")
    assert given.covers("DATABASE", "read")
    assert not given.covers("DATABASE", "export")
    assert (await team.trust(signed(scope=["db:*"]))).resources == ("DATABASE", "DISK")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"keys": {"root": "c2hvcnQ="}}, "keys.root: should be an Ed25519 key"),
        ({"roots": ["root"]}, "root has no public key"),
        ({"verify": "mcp"}, "server.tool, or module:function"),
        ({"chains": {"worker": None}}, "chains.worker: should be the path"),
        ({"depth_decay": 2}, "depth_decay"),
    ],
)
def test_mistakes_in_the_settings(settings, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        covey.Runtime(guardian={"aps": settings})


async def test_a_function_sees_each_link_with_its_message(guarded):
    seen = []

    async def verify(link, message):
        seen.append((link["signature"], json.loads(message)[1]))
        return True

    await guarded(verify=verify).trust(chain := two_links())

    assert seen == [(link["signature"], link["delegator"]) for link in chain]


@pytest.mark.parametrize("answer", [False, None, 1, "true", {"valid": True}, OSError("down")])
async def test_only_true_from_a_function_accepts(guarded, answer):
    def verify(link, message):
        if isinstance(answer, Exception):
            raise answer
        return answer

    with pytest.raises(covey.ConfigError, match=r"verify (did not accept|could not .*down)"):
        await guarded(verify=verify).trust(FOREIGN)


async def test_a_verifier_that_hangs_accepts_nothing(guarded):
    team = guarded(verify=lambda *_: asyncio.Event().wait(), limits={"call_timeout": 0.05})

    with pytest.raises(covey.ConfigError, match="TimeoutError"):
        await team.trust(FOREIGN)


async def test_roots_bind_any_verifier(guarded):
    with pytest.raises(covey.ConfigError, match="not a root"):
        await guarded(verify=lambda *_: True, roots=["root"]).trust(FOREIGN)


NOTARY = """
    import json
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("notary")

    @server.tool()
    def verify(link: dict, message: str) -> bool:
        return link["signature"] == "good" and json.loads(message)[1] == link["delegator"]

    @server.tool(structured_output=False)
    def repeat(link: dict, message: str) -> str:
        return link["signature"]

    @server.tool()
    def crash(link: dict, message: str) -> bool:
        raise RuntimeError

    server.run()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "accepted", "refused", "problem"),
    [
        ("notary.verify", ["good"], ["bad"], "did not accept"),
        ("notary.repeat", ["true", '{"valid": true}'], ["yes", "1", '{"valid": 1}'], "did not"),
        ("notary.crash", [], ["good"], "could not check"),
        ("notary.verfy", [], ["good"], 'Did you mean "notary.verify"'),
        ("absent.verify", [], ["good"], 'unknown MCP server "absent"'),
    ],
)
async def test_an_mcp_server_verifies(guarded, tmp_path, tool, accepted, refused, problem):
    write_files(tmp_path, {"notary.py": NOTARY})
    servers = {"notary": {"command": sys.executable, "args": ["notary.py"]}}
    team = guarded(mcp_servers=servers, verify=tool)

    for signature in accepted:
        assert (await team.trust(FOREIGN | {"signature": signature})).trust == 0.693
    for signature in refused:
        with pytest.raises(covey.ConfigError, match=problem):
            await team.trust(FOREIGN | {"signature": signature})


@pytest.mark.parametrize("chain", ["chain.json", "chain.yaml", signed(), signed()[0]], ids=type)
async def test_a_chain_in_the_settings_binds_its_agent(guarded, tmp_path, chain):
    write_files(tmp_path, dict.fromkeys(["chain.json", "chain.yaml"], json.dumps(signed())))
    team = guarded(**LOCAL, chains={"worker": chain})

    read, write = await tries(team, "ask FILE_SYSTEM read", "ask FILE_SYSTEM write")

    assert read == "ok"
    assert write.endswith('not for "write"')


@pytest.mark.parametrize(
    ("chain", "problem"),
    [
        ("missing.json", "missing.json: cannot read"),
        ("broken.json", "broken.json:1: not valid JSON"),
        (signed(by="stranger"), "signature is not by root"),
        (signed(delegatee="other"), "leads to other, not to worker"),
        (signed(expires_at=1), "has expired"),
        ({"delegatee": "worker"}, "is required"),
    ],
)
async def test_an_agent_whose_chain_fails_gets_nothing(guarded, caplog, chain, problem):
    Path("broken.json").write_text("[{")
    team = guarded(**LOCAL, chains={"worker": chain})

    said = await tries(team, "ask FILE_SYSTEM read", "use read")

    assert all("is not valid" in each and problem in each for each in said)
    assert caplog.text.count("the APS chain of worker was rejected, and grants no access") == 1


async def test_a_chain_is_verified_when_needed_and_until_it_passes(guarded):
    asked = []

    def verify(link, message):
        asked.append(link["delegatee"])
        return len(asked) > 1

    team = guarded(verify=verify, chains={"worker": signed(), "idle": signed(delegatee="idle")})

    first, *rest = await tries(team, "ask FILE_SYSTEM read", "ask FILE_SYSTEM read", "use read")

    assert "is not valid" in first
    assert (rest, asked) == (["ok", "ok"], ["worker", "worker"])


@pytest.mark.slow
def test_a_project_names_its_verifier_and_its_chains(tmp_path):
    files = {
        "covey.yaml": """
            guardian:
              resources: {FILE_SYSTEM: {}}
              aps:
                verify: notary:verify
                chains: {worker: chain.json}
        """,
        "notary.py": "def verify(link, message): return link['signature'] == 'good'",
        "chain.json": json.dumps(FOREIGN | {"delegatee": "worker"}),
        "agents/worker.py": f"""
            import covey

            @covey.agent
            async def worker(task, ctx):
                return (await ctx.request_access("FILE_SYSTEM", "{WHY}", "read"))["scope"]
        """,
    }
    write_files(tmp_path, files)
    assert covey_json(tmp_path, "run", "worker", "Go.")["result"] == "read"

    write_files(tmp_path, {"notary.py": ""})
    problems = covey_json(tmp_path, "check", code=2)["problems"]
    assert problems[0]["message"] == 'guardian.aps.verify: notary has nothing called "verify"'
