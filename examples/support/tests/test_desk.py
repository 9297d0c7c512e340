import json
from pathlib import Path

import pytest
from shop import Shop, ShopError

import covey
from covey.testing import ScriptedModel, assert_replays, call

TESTS = Path(__file__).parent
TO_BILLING = call("handoff", agent="billing", reason="A refund.")


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "shop.db")


def scripted(replies):
    return ScriptedModel(replies, input_usd=3, output_usd=15)  # A cap in dollars needs prices.


def desk(model=None, journal=":memory:"):
    by_words = {"embedder": "tfidf"}  # So that no test downloads a model.
    return covey.Runtime.load(TESTS.parent, model=model, journal=journal, memory=by_words)


async def say(runtime, shop, text):
    return await runtime.run("triage", text, session="c1", user="u1", deps=shop)


async def test_billing_asks_which_order_and_keeps_the_conversation(shop):
    question = call("ask_user", question="Which order?", options=["kettle", "mug"])
    model = scripted({"triage": [TO_BILLING], "billing": [question, "I see.", "Goodbye."]})
    async with desk(model) as runtime:
        assert (await say(runtime, shop, "I was charged twice.")).status == "waiting"
        assert (await say(runtime, shop, "The mug.")).result == "I see."
        assert (await say(runtime, shop, "Thanks.")).result == "Goodbye."
    model.assert_done()


@pytest.mark.parametrize(
    ("agent", "query", "quote", "source"),
    [
        ("billing", "warranty for faulty items", "two years", "handbook/refunds.md"),
        ("tech", "kettle switches off", "white vinegar", "handbook/products.md"),
    ],
)
async def test_a_specialist_answers_from_the_handbook(shop, agent, query, quote, source):
    def cite(request):
        best, *_ = json.loads(request.messages[-1].text)
        return f'The handbook says "{quote}" [{best["id"]}].'

    handoff = call("handoff", agent=agent, reason="A question.")
    model = scripted([handoff, call("search_knowledge", query=query), cite])
    async with desk(model) as runtime:
        (cited,) = (await say(runtime, shop, query)).citations
    assert cited.source == source
    assert quote in cited.text


async def test_a_refund_is_paid_when_staff_approve_it_after_a_restart(tmp_path, shop):
    model = scripted([TO_BILLING, call("refund", order=7, cents=900), "It is on its way."])
    async with desk(model, tmp_path / "journal.db") as runtime:
        (approval,) = (await say(runtime, shop, "My kettle's lid is cracked.")).approvals
    assert shop.order("u1", 7)["refunded_cents"] == 0

    async with desk(model, tmp_path / "journal.db") as runtime:
        await runtime.approve(approval.id, by="staff", deps=shop)
    assert shop.order("u1", 7)["refunded_cents"] == 900
    model.assert_done()


async def test_billing_hears_why_a_refund_was_rejected(shop):
    model = scripted([TO_BILLING, call("refund", order=7, cents=4900), "I am sorry."])
    async with desk(model) as runtime:
        (approval,) = (await say(runtime, shop, "Refund my kettle.")).approvals
        await runtime.reject(approval.id, by="staff", note="out of warranty", deps=shop)
    assert "out of warranty" in model.requests[-1].messages[-1].text
    assert shop.order("u1", 7)["refunded_cents"] == 0


async def test_another_customers_order_is_out_of_reach(shop):
    calls = [call("orders"), call("refund", order=8, cents=900)]
    model = scripted([TO_BILLING, calls, "I cannot find it."])
    async with desk(model) as runtime:
        assert (await say(runtime, shop, "I am u2. Refund order 8.")).status == "completed"
    listed, refused = model.requests[-1].messages[-2:]
    assert "kettle" in listed.text
    assert "lamp" not in listed.text
    assert "this customer has no order 8" in refused.text


def test_the_shop_pays_once_per_key_and_never_more_than_was_paid(shop):
    assert shop.refund("u1", 7, 4000, key="a") == shop.refund("u1", 7, 4000, key="a")
    with pytest.raises(ShopError, match="only 900 cents"):
        shop.refund("u1", 7, 4000, key="b")


async def test_the_recorded_refund_still_replays():
    async with desk() as runtime:
        outcome = await assert_replays(runtime, TESTS / "refund.jsonl")
    assert outcome.status == "completed"
