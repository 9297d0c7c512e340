"""`check_runs` and `ctx.patched`."""

import covey
from covey.testing import ScriptedModel


def billing(log, *, amount=5, extra=False, patched=False, broken=False):
    async def bill(task, ctx):
        if extra or (patched and await ctx.patched("check")):
            await ctx.step("check", log.append, "check")
        await ctx.step("pay", log.append, amount)
        if broken:
            raise KeyError("total")
        await ctx.wait_for("go")
        await ctx.call("writer")
        return await ctx.patched("later")

    model = ScriptedModel(lambda request: log.append("model") or "Done.")
    return bill, covey.ModelAgent("writer", model=model)


async def verdicts(rt):
    return [(each.verdict, each.detail) for each in await rt.check_runs()]


async def test_runs_are_checked_without_a_model_call_an_effect_or_a_write(runtime):
    log = []
    rt = runtime(*billing(log))
    run = (await rt.run("bill")).run
    await rt.signal(run, "go", resume=False)
    recorded = await rt.events(run)

    assert await verdicts(rt) == [("ok", "")]
    ((verdict, diff),) = await verdicts(runtime(*billing(log, amount=6)))
    assert (verdict, "bill/pay" in diff, "6" in diff) == ("changed", True, True)
    assert await verdicts(runtime(*billing(log, broken=True))) == [
        ("broken", "step bill would fail: KeyError: 'total'")
    ]
    assert await verdicts(runtime(*billing(log, extra=True))) == [
        ("unchecked", "it would first run the new step bill/check")
    ]
    assert [each[0] for each in await verdicts(runtime())] == ["broken"]
    assert (log, await rt.events(run)) == ([5], recorded)
    assert (await runtime(*billing(log, amount=6)).resume(run)).error.kind == "changed"


async def test_a_new_prompt_is_no_change_since_a_resume_keeps_the_recorded_one(runtime):
    def make(instructions):
        agent = covey.ModelAgent("a", instructions, model=ScriptedModel(lambda request: "Hi."))
        return runtime(agent, covey.Sequential("w", agents=["a", {"sleep": "1d"}]))

    await make("Be brief.").run("w")
    assert await verdicts(make("Be long.")) == [("ok", "")]


async def test_a_patch_gives_only_new_runs_the_new_path(runtime):
    old_log, new_log = [], []
    old = (await runtime(*billing(old_log)).run("bill")).run
    new = (await runtime(*billing(new_log, patched=True)).run("bill")).run
    assert await verdicts(runtime(*billing([], patched=True))) == [("ok", "")] * 2

    for run, log in ((old, old_log), (new, new_log)):
        rt = runtime(*billing(log, patched=True))
        assert (await rt.signal(run, "go")).result is True  # Neither had passed "later".
        assert (await rt.replay(run)).differences == []
    assert (old_log, new_log) == ([5, "model"], ["check", 5, "model"])

    fork = await runtime(*billing(new_log, patched=True)).fork(new, "bill/pay")
    noted = [e.data for e in await rt.events(fork.run) if getattr(e, "name", "") == "patched:check"]
    assert (noted, new_log[3:]) == ([True], [5])


async def test_the_agents_below_are_checked_and_none_is_begun(runtime):
    log = []

    def make(*, raises=False, sends=False, ships=True):
        async def inner(task, ctx):
            if sends:
                await ctx.call("send")
            if raises:
                raise KeyError("total")
            await ctx.wait_for("go")

        named = [covey.agent(lambda: log.append(1), name=n) for n in ["send", *["ship"] * ships]]
        return runtime(inner, *named, covey.Sequential("w", agents=["inner", "ship"]))

    await make().run("w")
    changes = ({"raises": True}, {"sends": True}, {"ships": False})
    found = [(await verdicts(make(**each)))[0][0] for each in changes]
    assert (found, log) == (["broken", "unchecked", "broken"], [])
