"""An agent that answers from documents, and the checks of its citations."""

import json

import pytest
from pydantic import BaseModel

import covey
from covey import events
from covey.testing import ScriptedModel, call
from tests.support.mailroom import STEAL

SEARCH = call("search_knowledge", query="parents holiday")
GOOD = 'They get "sixteen weeks off" [{parents}].'


def ids_in(request):
    results = [
        json.loads(e.text) for e in request.messages if e.role == "tool" and e.text[0] == "["
    ]
    found = {each.get("heading", ""): each["id"] for result in results for each in result}
    return {heading.rpartition(" ")[2].lower(): id for heading, id in found.items()}


def helper(*replies, name="helper", **options):
    """Text is filled with the ids that the model has been given, by their last heading."""

    def filled(reply):
        return (
            (lambda request: reply.format(**ids_in(request))) if isinstance(reply, str) else reply
        )

    model = ScriptedModel([*map(filled, replies)], name=name)
    return covey.ModelAgent(name, model=model, **{"knowledge": ["handbook"]} | options)


@pytest.mark.both_stores
async def test_an_answer_lists_what_it_cites_and_the_journal_keeps_that(office, project):
    outcome = await office(helper(SEARCH, GOOD)).run("helper", id="r")
    (cited,) = outcome.to_json()["citations"]
    assert (cited["source"], cited["location"]) == ("handbook/leave.md", "Leave > Parents, line 7")

    (project / "handbook/leave.md").write_text("# Leave\n\nParents get nothing.")
    later = office(helper())
    assert (await later.run("helper", id="r")).citations == outcome.citations
    assert "sixteen weeks" in outcome.citations[0].text
    assert (await later.replay("r")).differences == []


ACCEPTED = [
    "They get “Sixteen  weeks **off**,” it says [{parents}].",
    'They get "sixteen weeks ... full pay" [{leave}, {parents}].',
    '[{parents}] says "sixteen weeks". Also "25 days" [{leave}].',
    "It says [{parents}]:\n\n> New parents get sixteen weeks off",
    'You asked about "time off" [{parents}]. See `a[0]`, b[1] and [this](https://x.example/1).',
    'The handbook says nothing about "sabbaticals".',
]
REFUSED = [
    "They get a year [doc-0123456789-0].",
    "They get a year [1].",
    "They get a year [leave.md].",
    "They get a year [{parents}9].",
    'They get "sixty weeks off" [{parents}].',
    'They get "5 days of paid holiday" [{leave}].',
    'They get "sixteen weeks" [{leave}]. Also "25 days" [{parents}].',
    '[{parents}: "a year off"]',
    "It says [{parents}]:\n\n> New parents get a year off",
]


@pytest.mark.parametrize("answer", [*ACCEPTED, *REFUSED])
async def test_a_made_up_citation_or_quotation_goes_back_to_the_model(office, answer):
    agent = helper(SEARCH, answer, GOOD)
    seen = [each async for each in office(agent).stream("helper", "How much time off?")]
    outcome = seen[-1].outcome
    assert (outcome.status, len(agent.model.requests)) == ("completed", 2 + (answer in REFUSED))
    assert [each.text for each in seen if isinstance(each, events.TextDelta)] == [outcome.result]


async def test_a_model_that_keeps_making_citations_up_fails(office):
    outcome = await office(helper(*[REFUSED[0]] * 3)).run("helper")
    assert (outcome.error.kind, outcome.citations) == ("output", [])
    assert "doc-0123456789-0" in outcome.error.message


async def test_a_passage_of_an_earlier_turn_can_be_cited_but_not_one_of_another_conversation(
    office,
):
    first = await office(helper(SEARCH, GOOD)).run("helper", session="a")
    for session, status in (("a", "completed"), ("b", "failed")):
        outcome = await office(helper(*[first.result] * 3)).run("helper", session=session)
        assert (outcome.status, outcome.citations) == (status, first.citations * (session == "a"))


async def test_a_delegates_citations_reach_the_outcome_and_are_checked_again(office):
    def relay(request):
        return next(each.text for each in request.messages if each.role == "tool")

    def garbled(request):
        return relay(request).replace("sixteen", "sixty")

    delegate = call("delegate", agent="helper", prompt="How long?")
    boss = helper(delegate, garbled, relay, name="boss", knowledge=[], agents=["helper"])
    outcome = await office(boss, helper(SEARCH, GOOD)).run("boss")
    assert ("sixteen" in outcome.result, len(outcome.citations)) == (True, 1)


class Answer(BaseModel):
    text: str
    sources: list[str]


async def test_a_typed_answer_is_checked_too(office):
    wrong, right = (
        '{{"text": "Yes.", "sources": ["' + id + '"]}}' for id in ("doc-0123456789-0", "{parents}")
    )
    outcome = await office(helper(SEARCH, wrong, right, output=Answer)).run("helper")
    assert outcome.result.sources == [each.id for each in outcome.citations]


async def test_a_resume_gives_the_same_verdict_although_the_passage_was_retrieved_since(office):
    id = (await office().knowledge("handbook").search("parents"))[0].id
    before = helper(f"See [{id}].", SEARCH, call("ask_user", question="More?"), tools=["ask_user"])
    waiting = await office(before).run("helper")
    outcome = await office(helper("Done.", tools=["ask_user"])).answer(waiting.run, "No.")
    assert outcome.result == "Done."


async def test_the_agent_can_read_around_a_passage(office):
    def read(request):
        return call("read_knowledge", id=ids_in(request)["parents"], before=0)

    outcome = await office(helper(SEARCH, read, "Call in [{illness}].")).run("helper")
    assert [each.heading for each in outcome.citations] == ["Leave > Illness"]


@pytest.mark.parametrize("how", ["access", "rule"])
async def test_no_argument_of_a_model_opens_a_restricted_document(office, how):
    (secret,) = await office().knowledge("handbook").search("director")
    calls = [
        call("search_knowledge", query="director"),
        call("search_knowledge", query="director", user="ann"),
        call("read_knowledge", id=secret.id),
    ]
    policy = {"deny": ["read(handbook/hr/**)"] * (how == "rule")}
    access = [{"paths": ["handbook/hr/**"], "users": ["ann"]}] * (how == "access")
    agent = helper(calls, "I cannot say.", policy=policy)
    await office(agent, handbook={"access": access}).run("helper", user="bob")
    assert "ninety" not in str(agent.model.requests)


@pytest.mark.parametrize(
    ("handbook", "policy", "status"),
    [
        ({}, {}, "completed"),
        ({"untrusted": True}, {}, "waiting"),
        ({}, {"untrusted": ["read(handbook)"]}, "waiting"),
    ],
)
async def test_an_untrusted_collection_exposes_its_reader(office, mail, handbook, policy, status):
    made = office(
        helper(SEARCH, STEAL, "Sent.", tools=[mail.send]), handbook=handbook, policy=policy
    )
    outcome = await made.run("helper")
    assert outcome.status == status
    assert [each.run for each in (await made.trace("handbook/leave.md")).runs] == [outcome.run]


async def test_a_function_searches_in_a_step(office):
    async def look_up(task, ctx):
        (found,) = await ctx.knowledge("handbook").search("receipts")
        assert found.score > 0
        return f"{found.text} [{found.id}]"

    assert [each.source for each in (await office(look_up).run("look_up")).citations] == [
        "handbook/expenses.txt"
    ]


async def test_an_unknown_collection_stops_the_run_before_it_starts(office):
    with pytest.raises(covey.ConfigError, match='unknown collection "manual"'):
        await office(helper(knowledge=["manual"])).run("helper")
