"""A shop whose refunds can be counted, with a model that follows its instructions."""

import re

import covey
from covey.testing import ScriptedModel, call


class Shop:
    def __init__(self):
        self.refunds, self.lookups = [], []

        @covey.tool(read_only=True)
        def lookup(order: int) -> dict:
            """An order."""
            self.lookups.append(order)
            return {"order": order, "paid": 40}

        @covey.tool(approval=lambda amount: amount > 100)
        def refund(order: int, amount: int) -> str:
            """Pay back."""
            self.refunds.append((order, amount))
            return f"receipt-{len(self.refunds)}"

        self.tools = [lookup, refund]

    def clerk(self, amount=40, name="clerk", **options):
        def reply(request):
            last = request.messages[-1]
            order = int(
                re.findall(
                    r"\d+",
                    next(each.text for each in reversed(request.messages) if each.role == "user"),
                )[0]
            )
            if last.role == "user":
                return call("lookup", order=order)
            if "paid" in last.text:
                return call("refund", order=order, amount=amount)
            return f"Done: {last.text}"

        model = ScriptedModel(reply, name=f"scripted/{name}")
        return covey.ModelAgent(name, model=model, tools=self.tools, **options)
