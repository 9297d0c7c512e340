"""A payment whose ledger lies outside the journal."""

import asyncio

import covey

HANG = object()


class Bank:
    """Takes the money at once. The first calls then end in `faults`: exceptions, or HANG."""

    def __init__(self, *faults):
        self.paid, self._faults = [], list(faults)

    async def pay(self, cents: int = 5) -> str:
        self.paid.append(cents)
        if self._faults:
            if (fault := self._faults.pop(0)) is HANG:
                await asyncio.sleep(1000)
            raise fault
        return "paid"

    def tool(self, **options):
        return covey.tool(self.pay, **options)

    def agent(self, name="payer", /, **options):
        """A function agent that calls the tool once."""
        tool = self.tool(**options)

        async def pay(task, ctx):
            return await ctx.call_tool(tool, {"cents": 5})

        return covey.agent(pay, name=name)


def only_question(outcome, kind="unknown_outcome"):
    assert outcome.status == "waiting", outcome
    (asked,) = outcome.approvals
    assert asked.kind == kind
    return asked
