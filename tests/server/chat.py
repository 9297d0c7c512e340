"""An agent to chat with, which does what the user's last message names."""

import covey
from covey.testing import ScriptedModel, call
from tests.server.support import refund


@covey.tool(read_only=True)
def look(order: int) -> str:
    return f"order {order} is late"


class Desk:
    def __init__(self):
        self.requests = []
        model = ScriptedModel({"desk": self.reply, "expert": self.advise})
        self.agents = [
            covey.ModelAgent(
                "desk", model=model, tools=[look, refund, "ask_user"], agents=["expert", "clerk"]
            ),
            covey.ModelAgent("expert", model=model, tools=[look]),
            broken,
            gate,
        ]

    def reply(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        if last.role != "user":
            return f"Done: {last.text}" if "private" not in last.text else "Done."
        return {
            "look": ["Let me see.", call("look", order=7)],
            "ask": call("ask_user", question="Which order?", options=["7", "8"]),
            "refund": call("refund", cents=5),
            "consult": call("delegate", agent="expert", prompt="Advise."),
            "pass on": call("delegate", agent="clerk", prompt="Refund."),
        }.get(last.text, "Heard: " + " | ".join(each.text for each in request.messages))

    def advise(self, request):
        return "private advice" if request.messages[1:] else call("look", order=8)


@covey.agent
def broken(task):
    raise ValueError("the archive is down")


@covey.agent
async def gate(task, ctx):
    await ctx.approve("Go on?")
    return "Went on."
