"""What a tool is given is what was sent and what was approved."""

import math
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

import covey
from covey.testing import ScriptedModel
from covey.types.messages import ToolUse

AMOUNT = "99999999999999.99"


class Leg(BaseModel):
    amount: float
    cap: float = math.inf


@dataclass
class Fee:
    amount: float


def payer(text, tool):
    model = ScriptedModel(
        lambda request: "Done" if request.messages[1:] else ToolUse.parse("x", "pay", text)
    )
    return covey.ModelAgent("payer", model=model, tools=[tool]), model


@pytest.mark.parametrize("by_model", [True, False])
async def test_the_approver_and_the_tool_get_every_digit_after_a_resume(runtime, by_model):
    paid = []

    @covey.tool(approval=True)
    def pay(amount: Decimal, cents: int, rate: float):
        paid.append((amount, cents, rate))

    async def function(task, ctx):
        await ctx.call_tool(pay, {"amount": Decimal(AMOUNT), "cents": 2**53 + 1, "rate": math.pi})

    text = f'{{"amount": {AMOUNT}, "cents": {2**53 + 1}.0, "rate": 3.14159265358979323846}}'
    agent = payer(text, pay)[0] if by_model else covey.agent(function, name="payer")
    (asked,) = (await runtime(agent).run("payer")).approvals
    await runtime(agent).approve(asked.id)

    assert (asked.data["amount"], asked.data["cents"]) == (AMOUNT, 2**53 + 1)
    assert paid == [(Decimal(AMOUNT), 2**53 + 1, math.pi)]


@pytest.mark.parametrize(
    "text",
    [
        *(f'{{"amount": {each}}}' for each in ('"NaN"', '"-inf"', '"1e999"', "1e999", "NaN")),
        f'{{"amount": {10**400}}}',
        '{"exact": "NaN"}',
        '{"exact": "Infinity"}',
        '{"exact": 1e999}',
        '{"legs": [{"amount": "nan"}]}',
        '{"fee": {"amount": "Infinity"}}',
        '{"amount": 1, "amount": 999}',
    ],
)
async def test_nan_and_duplicate_keys_reach_neither_the_predicate_nor_the_tool(runtime, text):
    reached = []

    @covey.tool(approval=lambda amount: reached.append(amount))
    def pay(
        amount: float = 0, exact: Decimal = 0, legs: tuple[Leg, ...] = (), fee: Fee | None = None
    ):
        reached.append(amount)

    agent, model = payer(text, pay)
    await runtime().run(agent)

    assert reached == []
    assert model.requests[1].messages[-1].is_error


async def test_an_infinite_default_is_the_tools_own_business(runtime):
    def pay(leg: Leg, cap: float = math.inf):
        return min(leg.amount, leg.cap, cap)

    outcome = await runtime(tools=[pay]).call_tool("pay", {"leg": {"amount": 5}})
    assert outcome.result == 5


async def test_a_steps_own_arguments_may_be_anything(runtime):
    async def agent(task, ctx):
        return await ctx.step("look", lambda leg, cap: leg.cap == cap, Leg(amount=1), math.inf)

    assert (await runtime().run(agent)).result is True
