"""An agent that answers from documents, and the checks of its citations."""

import json

import pytest
from pydantic import BaseModel

import covey
from covey import events
from covey.testing import ScriptedModel, call
from tests.support import write_files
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


EXPENSES = """# Expenses

Holiday homes cost $1,500 for 2.5 days. Apply in the [HR portal](https://hr.example) before Q&amp;A.

Taxis are not paid for. Guests can't stay overnight. Staff with no car are paid a train ticket.
"""
QUESTION = "Is it true that parents get a year off on full pay?"
ACCEPTED = [
    "They get “Sixteen  weeks **off**,” it says [{parents}].",
    'They get "sixteen weeks ... full pay" [{leave}, {parents}].',
    '[{parents}] says "sixteen weeks". Also "25 days" [{leave}].',
    "It says [{parents}]:\n\n> New parents get sixteen weeks off",
    "Sixteen weeks [{parents}]. See `a[1]`, b[1] and [this](https://x.example/1).",
    'The handbook says nothing about "long unpaid sabbaticals".',
    'You asked about "a year off on full pay". No [{parents}].',
    'It does not mention "adoption leave", but parents get sixteen weeks [{parents}].',
    'It does not mention "adoption" [{parents}].',
    'Sixteen weeks. [{parents}] You could write: "I would like to start in May."',
    '[{parents}] says "sixteen weeks off", and [{leave}] says "25 days of paid holiday".',
    'It says "25 days of paid holiday".\n\nSources:\n- [{parents}] Parents\n- [{leave}] Leave',
    "> New parents get sixteen weeks off.\n> — Employee Handbook [{parents}]",
    "> New parents get sixteen weeks off. (Source: [{parents}])",
    '> "New parents get sixteen weeks off" — Leave policy [{parents}]',
    "Sixteen weeks [{parents}].\n\n> **Note:** ask early,\n> and in writing [{parents}].",
    'It says "Apply in the HR portal before Q&A", and "1,500 for 2.5 days" [{expenses}].',
    'It says that "[n]ew parents get [...] full pay" [{parents}].',
    "It's the parents' right, and they've had it since the '90s or the founders' day [{parents}].",
    "Sixteen weeks [{parents}] (see [handbook/leave.md]). Write to [hr@example.com] in [2025].",
    'It says "Taxis are not ... for", and "are ... a train ticket" [{expenses}].',
    "Sixteen weeks.[^1]\n\n[^1]: [{parents}]",
    '{{"answer": "about four months", "source": "{parents}"}}',
]
REFUSED = [
    "They get a year [doc-0123456789-0].",
    "They get a year [1].",
    "They get a year [leave.md].",
    "They get a year [{parents}9].",
    'They get "sixty weeks off" [{parents}].',
    'They get "5 days of paid holiday" [{leave}].',
    'They get "sixteen weeks" [{leave}].\n\nAlso "25 days" [{parents}].',
    'It says "parents get a year off on full pay" [{parents}].',
    '[{parents}] says "parents get a year off on full pay".',
    'It says "parents get two years". That is generous [{parents}].',
    'It says "parents get two years".\n\nSource: [{parents}]',
    'It says [{parents}]:\n\n"Parents get two years."',
    'It says "parents get\ntwo years" [{parents}].',
    *(f"It says {a}it's two years{b} [{{parents}}]." for a, b in ("‘’", "''", "『』")),  # noqa: RUF001
    'It says "New parents get [fifty-two] weeks off" [{parents}].',
    *(f'It says "{each}" [{{expenses}}].' for each in ("5 days", "€1,500", "$1", "500 for")),
    "It says [{parents}]:\n\n> New parents get sixteen weeks off\n\n> They also get a car.",
    "> They also get a car.\n> — Employee Handbook [{parents}]",
    *(f"They get a year{each}." for each in ("[1]", " [1, 2]", " [Source 1]", " (doc-abc123-1)")),
    *(
        f'It says "{each}" [{{expenses}}].'
        for each in ("Taxis are ... paid for", "Guests can […] stay", "Staff with … car are paid")
    ),
    "父母有一年假期[1]。",
    "They get a year [{parents}, doc-12345-7].",
    '[{parents}: "a year off"]',
    "It says [{parents}]:\n\n> New parents get a year off",
]


@pytest.mark.parametrize("answer", [*ACCEPTED, *REFUSED])
async def test_a_made_up_citation_or_quotation_goes_back_to_the_model(office, project, answer):
    write_files(project, {"handbook/expenses.md": EXPENSES})
    agent = helper(SEARCH, answer, GOOD)
    seen = [each async for each in office(agent).stream("helper", QUESTION)]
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
    outcome, streamed = await shown(office(boss, helper(SEARCH, GOOD)).stream("boss"))
    assert ("sixteen" in outcome.result, len(outcome.citations)) == (True, 1)
    assert streamed == [outcome.result]


async def shown(stream):
    """The outcome, and the pieces of text that the user was shown."""
    seen = [each async for each in stream]
    return seen[-1].outcome, [
        e.text for e in seen if isinstance(e, events.TextDelta) and e.for_user
    ]


async def test_a_later_step_is_checked_before_its_text_is_shown(office):
    writer = helper("A year [doc-abc123-1].", "Sixteen weeks.", name="writer", knowledge=[])
    flow = covey.Sequential("flow", agents=["helper", "writer"])
    _, streamed = await shown(office(helper(SEARCH, GOOD), writer, flow).stream("flow"))
    assert streamed == ["Sixteen weeks."]


async def test_a_later_turn_without_knowledge_is_checked_before_its_text_is_shown(office):
    first = await office(helper(SEARCH, GOOD)).run("helper", session="a")
    later = helper(first.result.replace("sixteen", "sixty"), first.result, knowledge=[])
    outcome, streamed = await shown(office(later).stream("helper", session="a"))
    assert (streamed, outcome.citations) == ([first.result], first.citations)


async def test_a_fork_and_a_function_can_cite_what_an_earlier_turn_retrieved(office):
    def echo(task):
        return task.history[-1].text

    made = office(helper(SEARCH, "Sixteen weeks.", "Yes.", GOOD, GOOD), echo)
    await made.run("helper", session="a")
    second = await made.run("helper", session="a")
    assert len((await made.fork(second.run, "helper/turn-1")).citations) == 1
    third = await made.run("helper", session="a")
    assert (await made.run("echo", session="a")).citations == third.citations != []


@pytest.mark.parametrize(
    ("wrap", "source"),
    [
        (lambda found: {"passages": found}, "handbook/leave.md"),
        (lambda found: f"<data>{json.dumps(found)}</data>", "handbook/leave.md"),
        (lambda found: "\n".join(f"{each['id']}: {each['text']}" for each in found), ""),
    ],
)
async def test_a_hook_may_wrap_and_mask_a_searchs_result(office, wrap, source):
    def masked(call, found):
        return wrap([each | {"text": each["text"].replace("full", "***")} for each in found])

    (passage,) = await office().knowledge("handbook").search("parents")
    hook = covey.after(masked, tool="search_knowledge")
    made = office(helper(SEARCH, GOOD.format(parents=passage.id)), middleware=[hook])
    (cited,) = (await made.run("helper")).citations
    assert (cited.source, "on *** pay" in cited.text) == (source, True)


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_citations_do_not_show_what_a_hook_has_masked_in_the_answer(office, depth):
    @covey.agent
    async def relay(task, ctx):
        outcome = await ctx.call("relay" if task.input > 1 else "helper", input=task.input - 1)
        assert "sixteen" not in str(outcome.to_json())
        return outcome.result

    hook = covey.after(lambda _, text: text.replace("sixteen", "*"), agent="helper", action="agent")
    made = office(helper(SEARCH, GOOD), relay, middleware=[hook])
    outcome = await made.run("relay" if depth else "helper", input=depth)
    assert [each.source for each in outcome.citations] == ["handbook/leave.md"]
    assert "sixteen" not in str(outcome.to_json())


class Answer(BaseModel):
    text: str
    sources: list[str]


@pytest.mark.parametrize(
    "wrong",
    [
        '{{"text": "Yes.", "sources": ["doc-0123456789-0"]}}',
        '{{"text": "Yes.", "sources": ["doc-abc123-1"]}}',
        '{{"sources": ["{parents}"], "text": "It says “a year off”."}}',
    ],
)
async def test_a_typed_answer_is_checked_too(office, wrong):
    right = '{{"text": "Right.", "sources": ["{parents}"]}}'
    outcome = await office(helper(SEARCH, wrong, right, output=Answer)).run("helper")
    assert outcome.result == Answer(text="Right.", sources=[each.id for each in outcome.citations])


async def test_ids_as_keys_are_citations(office):
    replies = ('{{"doc-0123456789-0": "a year"}}', '{{"{parents}": "sixteen weeks"}}')
    outcome = await office(helper(SEARCH, *replies, output={"type": "object"})).run("helper")
    assert [*outcome.result] == [each.id for each in outcome.citations]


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
