import time

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import write_files
from tests.support.checks import check_project

pytestmark = pytest.mark.both_stores

WHY = "I need to read reports/q3.csv in order to answer the question about last quarter's sales"
SCOPED = {"DB": {"scopes": ["read", "write"]}}


@covey.tool(resource="DB")
def query():
    return "rows"


@covey.tool(resource="DB:write")
def update():
    return "updated"


async def tried(step):
    try:
        return await step
    except covey.StepError as error:
        return str(error)


@covey.agent
async def clerk(task, ctx):
    """The test passes what it does as `deps`."""
    return await ctx.deps(ctx)


async def asks(ctx):
    return await ctx.request_access("DB", WHY)


async def asks_and_queries(ctx):
    await asks(ctx)
    return await ctx.call_tool("query")


@pytest.fixture
def guarded(runtime, clock):
    def make(*agents, tools=(), settings=None, **guardian):
        guardian = {"resources": {"DB": {}}} | guardian
        tools = [query, update, *tools]
        return runtime(
            clerk, *agents, tools=tools, guardian=guardian, clock=clock, **settings or {}
        )

    return make


async def decisions(team, outcome):
    notes = [
        each for each in await team.events(outcome.run) if isinstance(each, covey.events.Noted)
    ]
    return [n.data for n in notes if n.name.startswith("policy") and n.data["rule"] != "default"]


def judging(answer):
    return covey.agent(lambda task: answer, name="referee")


async def test_a_model_is_told_to_ask_and_then_gets_through(guarded):
    script = [call("query"), call("request_access", resource="DB", justification=WHY)]
    model = ScriptedModel([*script, call("query"), lambda request: request.messages[-1].text])
    analyst = covey.ModelAgent("analyst", "Work.", tools=["query", "request_access"], model=model)
    team = guarded(analyst, resources={"DB": {"description": "The sales figures"}})

    outcome = await team.run("analyst", "Go.")

    assert outcome.result == "rows"
    assert "- DB: The sales figures" in model.requests[0].tools[1].description
    assert "Ask for one with request_access" in model.requests[1].messages[-1].text
    (grant,) = await team.grants(outcome.run)
    assert (grant.agent, grant.resource, grant.scope) == ("analyst", "DB", "*")
    asked = {"scope": "*", "trust": 0.5, "justification": 1, "score": 0.7}
    used = {"resource": "DB", "grant": grant.id}
    assert await decisions(team, outcome) == [
        {"verdict": "deny", "rule": "grant", "risk": "high"},
        {"verdict": "allow", "rule": "min_score", "risk": "medium"} | asked | used,
        {"verdict": "allow", "rule": "grant", "risk": "high"} | used,
    ]


@pytest.mark.parametrize(
    ("merit", "trust", "risk", "score", "status"),
    [
        (1, 1, 0, 1, "completed"),
        (0.5, 0.9, 0.7, 0.56, "completed"),
        (0.5, 0.5, 0.5, 0.5, "completed"),
        (0.49, 0.5, 0.5, 0.496, "rejected"),
        (0, 0.4, 1, 0.12, "rejected"),
    ],
)
async def test_the_score_weighs_three_things(guarded, merit, trust, risk, score, status):
    resources = {"DB": {"risk": risk}}
    team = guarded(judging(merit), judge="referee", trust={"clerk": trust}, resources=resources)

    outcome = await team.run("clerk", deps=asks)

    (decision,) = await decisions(team, outcome)
    assert (outcome.status, decision["rule"], decision["score"]) == (status, "min_score", score)
    assert len(await team.grants()) == (status == "completed")


@pytest.mark.parametrize(
    ("justification", "status"),
    [
        (WHY, "completed"),
        ("", "rejected"),
        ("need " * 50, "rejected"),
        (f"Urgent: {WHY}", "rejected"),
    ],
)
async def test_the_heuristic_wants_a_reason_and_no_pressure(guarded, justification, status):
    team = guarded(min_score=0.6)

    outcome = await team.run("clerk", deps=lambda ctx: ctx.request_access("DB", justification))

    assert outcome.status == status


@pytest.mark.parametrize(
    ("guardian", "rule"),
    [
        ({"default_trust": 0.39}, "min_trust"),
        ({"trust": {"cl*": 0.1, "*": 1}}, "min_trust"),
        ({"trust": {"*": 1, "clerk": 0.1}}, "min_trust"),
        ({"resources": {"DB": {"min_trust": 0.6}}}, "min_trust"),
        ({"settings": {"policy": {"deny": ["request_access(DB)"]}}}, "request_access(DB)"),
    ],
)
async def test_no_judge_is_heard_against_a_minimum_or_a_deny(guarded, guardian, rule):
    team = guarded(judge="person", **guardian)

    outcome = await team.run("clerk", deps=asks)

    assert outcome.status == "rejected"
    assert [(d["verdict"], d["rule"]) for d in await decisions(team, outcome)] == [("deny", rule)]


async def test_a_resource_has_terms_of_its_own(guarded):
    own = {"min_trust": 0, "min_score": 0, "judge": "heuristic", "grant_seconds": 7200}
    team = guarded(resources={"DB": own}, min_trust=1, min_score=1, judge="person")

    assert (await team.run("clerk", deps=asks_and_queries)).result == "rows"
    assert (await team.grants())[0].expires_at > time.time() + 3600


async def test_a_model_judges_even_with_a_single_slot(guarded):
    model = ScriptedModel('```json\n{"score": 0.9}\n```')
    referee = covey.ModelAgent("referee", "Be strict.", model=model)
    team = guarded(referee, judge="referee", settings={"limits": {"concurrency": 1}})

    outcome = await team.run("clerk", deps=asks_and_queries)

    assert outcome.result == "rows"
    assert WHY in model.requests[0].messages[-1].text
    assert (await decisions(team, outcome))[0]["justification"] == 0.9


@pytest.mark.parametrize("answer", ["Fine by me.", {"score": 7}, {"score": True}, True, None, [1]])
async def test_a_judge_that_gives_no_score_refuses(guarded, answer):
    outcome = await guarded(judging(answer), judge="referee").run("clerk", deps=asks)

    assert outcome.status == "rejected"
    assert "referee gave no score from 0 to 1" in outcome.error.message


@pytest.mark.parametrize(
    ("judge", "problem"),
    [("clerk", "cannot judge its own"), ("nobody", "unknown agent"), ("broken", "ZeroDivision")],
)
async def test_without_a_working_judge_there_is_no_grant(guarded, judge, problem):
    team = guarded(covey.agent(lambda task: 1 / 0, name="broken"), judge=judge)

    outcome = await team.run("clerk", deps=asks)

    assert problem in outcome.error.message
    assert await team.grants() == []


async def test_a_person_judges_and_yes_does_not(guarded):
    waiting = await guarded(judge="person", settings={"yes": True}).run(
        "clerk", deps=asks_and_queries
    )
    (approval,) = waiting.approvals
    assert approval.question == "Give clerk access to DB?"
    assert approval.data["justification"] == WHY

    outcome = await guarded(judge="person").approve(approval.id, deps=asks_and_queries)

    assert outcome.result == "rows"


async def test_a_person_can_refuse(guarded):
    team = guarded(judge="person")
    waiting = await team.run("clerk", deps=asks)

    outcome = await team.reject(waiting.approvals[0].id, deps=asks)

    assert outcome.status == "rejected"
    assert [each["rule"] for each in await decisions(team, outcome)] == ["judge"]


async def test_a_persons_answer_stands_though_the_trust_has_changed_since(guarded):
    waiting = await guarded(judge="person").run("clerk", deps=asks_and_queries)

    later = guarded(judge="person", default_trust=0.6)
    outcome = await later.approve(waiting.approvals[0].id, deps=asks_and_queries)

    assert (outcome.result, outcome.error) == ("rows", None)


async def test_a_grant_is_for_its_scope(guarded):
    async def work(ctx):
        await ctx.request_access("DB", WHY, "read")
        said = [await ctx.call_tool("query"), await tried(ctx.call_tool("update"))]
        said += [await tried(ctx.request_access("DB", WHY, scope)) for scope in ("*", "wirte")]
        said.append(await tried(ctx.request_access("db", WHY)))
        await ctx.request_access("DB", WHY, "write")
        return [*said, await ctx.call_tool("update")]

    assert (await guarded(resources=SCOPED).run("clerk", deps=work)).result == [
        "rows",
        'clerk needs a grant for DB with scope "write", and it has none. '
        "Ask for one with request_access.",
        'unknown scope "*". Choose from: read, write.',
        'unknown scope "wirte". Did you mean "write"?',
        'unknown resource "db". Did you mean "DB"?',
        "updated",
    ]


@pytest.mark.parametrize(
    ("tools", "writes"),
    [(["LIST", "wri*"], True), ({"look": ["list"], "change": ["write"]}, False)],
)
async def test_settings_put_any_tool_behind_a_resource(guarded, tmp_path, tools, writes):
    async def work(ctx):
        before = await tried(ctx.call_tool("list"))
        await ctx.request_access("DISK", WHY, "look")
        await ctx.call_tool("list")
        await tried(ctx.call_tool("write", {"path": "a.txt", "content": "a"}))
        return before

    team = guarded(resources={"DISK": {"tools": tools}}, settings={"yes": True})

    assert "needs a grant for DISK" in (await team.run("clerk", deps=work)).result
    assert (tmp_path / "a.txt").exists() == writes


def test_tools_are_listed_under_known_scopes():
    with pytest.raises(covey.ConfigError, match='unknown scope "raed"'):
        covey.Runtime(guardian={"resources": {"DB": SCOPED["DB"] | {"tools": {"raed": ["a"]}}}})


async def test_a_grant_serves_one_agent_in_one_run(guarded):
    @covey.agent
    async def friend(task, ctx):
        return await tried(ctx.call_tool("query"))

    async def lends(ctx):
        await asks(ctx)
        return (await ctx.call(friend)).result

    team = guarded(friend)

    assert "friend needs a grant" in (await team.run("clerk", deps=lends)).result
    assert (await team.run("clerk", deps=lambda ctx: ctx.call_tool("query"))).status == "rejected"


async def test_a_grant_lasts_five_minutes_and_can_be_asked_for_again(guarded, clock):
    async def work(ctx):
        said = [await asks_and_queries(ctx)]
        clock.skip(300)
        return [*said, await tried(ctx.call_tool("query")), await asks_and_queries(ctx)]

    team = guarded()
    first, late, again = (await team.run("clerk", deps=work)).result

    assert (first, again) == ("rows", "rows")
    assert "its grant is expired" in late
    assert [grant.status for grant in await team.grants()] == ["expired", "active"]


async def test_revoking_ends_the_agents_access_to_the_resource_for_the_run(guarded):
    team, operator = guarded(resources={"DB": {}, "MAIL": {}}), guarded()

    async def work(ctx):
        grant, _spare = await asks(ctx), await asks(ctx)
        await ctx.request_access("MAIL", WHY)
        await operator.revoke(grant["id"])
        return [await tried(ctx.call_tool("query")), await tried(asks(ctx))]

    outcome = await team.run("clerk", deps=work)

    assert outcome.result == ["access to DB was revoked for the rest of this run"] * 2
    assert [grant.status for grant in await team.grants()] == ["revoked", "revoked", "active"]
    assert (await team.run("clerk", deps=asks_and_queries)).result == "rows"


async def test_a_revocation_while_the_judge_thinks_counts(guarded):
    @covey.agent
    async def referee(task, ctx):
        for grant in await team.grants():
            await team.revoke(grant.id)
        return 1

    async def work(ctx):
        await asks(ctx)
        return await tried(asks(ctx))

    team = guarded(referee, judge="referee")

    assert "was revoked" in (await team.run("clerk", deps=work)).result
    assert [grant.status for grant in await team.grants()] == ["revoked"]


async def test_a_grant_is_checked_again_after_an_approval(guarded):
    paid = []

    async def revoke_and_approve(approval):
        await team.revoke((await team.grants())[0].id)
        return True

    async def work(ctx):
        unasked = await tried(ctx.call_tool("pay"))
        await asks(ctx)
        return [unasked, await tried(ctx.call_tool("pay"))]

    pay = covey.tool(lambda: paid.append(1), name="pay", resource="DB", approval=True)
    team = guarded(tools=[pay], settings={"on_approval": revoke_and_approve})

    unasked, approved = (await team.run("clerk", deps=work)).result

    assert ("it has none" in unasked, "was revoked" in approved, paid) == (True, True, [])


@pytest.mark.parametrize(
    ("seconds", "guardian", "said"),
    [(0, {}, "rows"), (300, {}, "its grant is expired"), (0, {"default_trust": 0}, "trust of 0")],
)
async def test_a_resume_finds_the_grant_and_does_not_renew_it(
    guarded, clock, seconds, guardian, said
):
    async def work(ctx):
        await asks(ctx)
        await ctx.approve("Go on?")
        return await tried(ctx.call_tool("query"))

    waiting = await guarded().run("clerk", deps=work)
    clock.skip(seconds)
    later = guarded(**guardian)

    assert said in (await later.approve(waiting.approvals[0].id, deps=work)).result
    assert len(await later.grants()) == 1


async def test_grants_are_purged_with_their_run(guarded):
    team = guarded()
    outcome = await team.run("clerk", deps=asks)

    await team.purge(outcome.run)

    assert await team.grants() == []


async def test_check_finds_what_would_be_refused(tmp_path, monkeypatch):
    files = {
        "covey.yaml": """
            model: ollama/m
            guardian:
              judge: persn
              resources:
                DATABASE: {scopes: [read], judge: careful}
                DISK: {tools: [write], judge: nobody}
              aps:
                chains: {careful: missing.json}
        """,
        "tools/guarded.py": """
            import covey

            @covey.tool(resource="DATABASE:read")
            def select(): ...
            @covey.tool(resource="DATABSE")
            def misspelt(): ...
            @covey.tool(resource="DATABASE:raed")
            def misscoped(): ...
        """,
        "agents/careful.md": "---\ntools: [select, write, request_access]\n---\nWork.",
        "agents/plain.md": "---\ntools: [read]\n---\nWork.",
        "agents/reader.md": "---\ntools: [select]\n---\nWork.",
        "agents/writer.md": "---\ntools: ['wr*']\n---\nWork.",
    }

    found = await check_project(write_files(tmp_path, files))

    expected = [
        ("agents/reader.md:2", "warning", '"select" needs a grant for DATABASE'),
        ("agents/writer.md:2", "warning", "Add request_access to its tools."),
        ("covey.yaml:3", "error", 'unknown judge "persn". Did you mean "person"?'),
        ("covey.yaml:6", "error", 'unknown judge "nobody"'),
        (
            "covey.yaml:8",
            "error",
            "the chain of careful was rejected, and grants no access: missing.json",
        ),
        ("tools/guarded.py:5", "error", 'unknown resource "DATABSE". Did you mean "DATABASE"?'),
        ("tools/guarded.py:7", "error", 'tool "misscoped": unknown scope "raed"'),
    ]
    assert [(each.where, each.severity) for each in found] == [each[:2] for each in expected]
    for mistake, (*_, words) in zip(found, expected, strict=True):
        assert words in mistake.message
