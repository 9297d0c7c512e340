import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.workflows.desk import detours, fail, in_turn

TEAMS = """pattern: hierarchical, supervisor: boss,
teams: {credit: {lead: lead, members: [fico]}, income: {lead: other, members: [w2]}}"""
UNSURE = {"confidence": 0.4}


def asks(member):
    async def delegate(task, ctx):
        return (await ctx.call(member, input=task.input)).result

    return delegate


async def test_models_delegate_to_their_own_teams_only(desk):
    model = ScriptedModel(
        {
            "boss": [
                call("delegate", agent="fico", prompt="Score."),
                call("delegate", agent="lead", prompt="Assess."),
                "approved",
            ],
            "lead": [
                call("delegate", agent="w2", prompt="Income?"),
                call("delegate", agent="fico", prompt="Score."),
                "good",
            ],
            "fico": ["720"],
        }
    )
    models = {name: covey.ModelAgent(name) for name in ("boss", "lead", "fico")}
    desk.flow(TEAMS, "other w2", {"model": model}, **models)

    assert (await desk.run(prompt="Decide.")).result == "approved"

    last = {each.agent: each for each in model.requests}
    refusals = [last[name].messages[2].text for name in ("boss", "lead")]
    assert ['unknown agent "fico"' in refusals[0], 'unknown agent "w2"' in refusals[1]] == [
        True
    ] * 2
    assert [last[name].messages[-1].text for name in ("boss", "lead")] == ["good", "720"]
    assert not last["fico"].tools
    assert desk.calls == []
    model.assert_done()


async def test_a_model_supervisor_hears_of_a_leads_low_confidence(desk):
    model = ScriptedModel([call("delegate", agent="lead", prompt="Assess."), "refer"])
    desk.flow(
        f"{TEAMS}, escalation_path: [supervisor, manual_review]",
        "fico other w2",
        {"model": model},
        boss=covey.ModelAgent("boss"),
        lead=UNSURE,
    )

    outcome = await desk.run(prompt="Decide.")

    reason = "its confidence of 0.4 is below 0.7"
    assert outcome.result == "refer"
    assert reason in model.requests[-1].messages[-1].text
    assert [each[1:] for each in detours(outcome)] == [("escalated", reason, "boss")]


async def test_functions_make_their_own_calls_and_members_can_be_objects(runtime):
    fico = covey.agent(lambda: 720, name="fico")
    teams = {"credit": {"lead": covey.agent(asks("fico"), name="lead"), "members": [fico]}}
    flow = covey.Hierarchical(
        "flow", supervisor=covey.agent(asks("lead"), name="boss"), teams=teams
    )

    assert (await runtime(flow).run("flow")).result == 720


@pytest.mark.parametrize("answer", [fail, UNSURE, {"status": "FAILED"}])
async def test_trouble_climbs_through_the_lead_and_the_supervisor_to_a_person(desk, answer):
    desk.flow(
        f"{TEAMS}, escalation_path: [supervisor, manual_review]",
        "other w2",
        boss=asks("lead"),
        lead=asks("fico"),
        fico=answer,
    )

    waiting = await desk.run()
    done = await desk.approve(waiting, data="by hand")

    assert [(each.action, each.to) for each in done.detours] == [
        ("escalated", "lead"),
        ("escalated", "boss"),
        ("manual_review", None),
    ]
    assert (done.result, desk.calls) == ("by hand", ["fico"])


async def test_a_rung_below_the_supervisor_settles_a_leads_trouble(desk):
    desk.flow(
        f"{TEAMS}, escalation_path: [senior, supervisor]",
        "fico other w2 senior",
        boss=asks("lead"),
        lead=UNSURE,
    )

    assert (await desk.run()).result == "SENIOR"
    assert desk.context("senior")["failure"]["result"] == UNSURE


async def test_a_lead_that_fails_differently_on_a_resume_climbs_again(desk):
    def other_error(task):
        raise covey.CoveyError("still down")

    desk.flow(
        f"{TEAMS}, escalation_path: [senior, supervisor]",
        "fico other w2",
        boss=asks("lead"),
        lead=in_turn(fail, other_error),
        senior=in_turn(fail, "settled"),
    )

    assert (await desk.resume(await desk.run())).result == "settled"


@pytest.mark.parametrize(
    "keys",
    [
        {"teams": {"t": {"lead": "lead", "members": ["boss"]}}},
        {"teams": {"t": {"lead": "lead"}}, "escalation_path": ["lead", "supervisor"]},
    ],
)
def test_two_roles_that_would_make_a_circle_are_refused(keys):
    with pytest.raises(covey.ConfigError, match="has two roles"):
        covey.Hierarchical("flow", supervisor="boss", **keys)
