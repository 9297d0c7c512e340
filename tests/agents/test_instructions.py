"""Instructions that are a function of the context."""

import pytest

import covey
from covey.testing import ScriptedModel, call


@covey.tool(approval=True)
def pay():
    return "paid"


async def greeting(ctx: "covey.Context[str]"):
    return f"Serve {ctx.user} at {ctx.deps}."


@pytest.mark.parametrize("function", [greeting, lambda ctx: f"Serve {ctx.user} at {ctx.deps}."])
async def test_each_run_gets_its_own(runtime, function):
    model = ScriptedModel(["a", "b"])
    made = runtime(covey.ModelAgent("clerk", function), model=model)

    await made.run("clerk", user="u1", deps="Kettles")
    await made.run("clerk", user="u2", deps="Pots")

    instructions = [request.instructions for request in model.requests]
    assert instructions == ["Serve u1 at Kettles.", "Serve u2 at Pots."]


@pytest.mark.parametrize("edited", [lambda ctx: "Edited.", "Edited."])
async def test_a_resume_uses_the_recorded_text(runtime, edited):
    model = ScriptedModel([call("pay"), "Done."])
    first = runtime(covey.ModelAgent("clerk", lambda ctx: "First.", tools=[pay]), model=model)
    [asked] = (await first.run("clerk")).approvals

    later = runtime(covey.ModelAgent("clerk", edited, tools=[pay]), model=model)

    assert (await later.approve(asked.id)).result == "Done."
    assert [request.instructions for request in model.requests] == ["First.", "First."]


async def test_a_function_that_failed_is_called_again_once_it_is_mended(runtime):
    model = ScriptedModel(["Done."])
    failed = await runtime(covey.ModelAgent("clerk", lambda ctx: None), model=model).run("clerk")
    assert "instructions should return text, not None" in failed.error.message

    mended = runtime(covey.ModelAgent("clerk", lambda ctx: "Mended."), model=model)

    assert (await mended.resume(failed.run)).result == "Done."
    assert model.requests[0].instructions == "Mended."


async def test_the_function_may_make_steps_and_a_conversation_goes_on(runtime):
    async def remembering(ctx):
        return f"{len(await ctx.memory.search('kettles'))} notes."

    model = ScriptedModel(["One.", "Two."])
    made = runtime(covey.ModelAgent("clerk", remembering), model=model)

    await made.run("clerk", "First", session="s")
    await made.run("clerk", "Second", session="s")

    assert model.requests[1].instructions == "0 notes."
    assert [message.text for message in model.requests[1].messages] == ["First", "One.", "Second"]


@pytest.mark.parametrize("wrong", [lambda: "text", ["a", "b"]])
def test_anything_else_is_refused_at_once(wrong):
    with pytest.raises(covey.ConfigError, match="instructions should be text, or a function"):
        covey.ModelAgent("clerk", wrong)
