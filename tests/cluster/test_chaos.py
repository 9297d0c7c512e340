"""Three workers: one is killed, one is frozen past its lease, and the database crashes."""

import asyncio
import signal
from collections import Counter

import pytest

import covey
from tests.cluster.project import workers, write_project
from tests.support import until

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(400)]

LEASE, TOKENS_A_CALL = 3, 100
# A killed call stays counted at a token for each byte, which must cover the 50 that `reply` bills.
SPEND = "Spend. " * 10
AGENTS = """
    import asyncio, os, covey
    from covey.testing import ScriptedModel

    def note(file, what):
        with open(file, "a") as lines:
            lines.write(f"{what} {os.getpid()}\\n")

    async def reply(request):
        note("calls.txt", request.agent)
        await asyncio.sleep(0.3)
        return covey.Reply(covey.Message("assistant", "ok"), usage=covey.Usage(50, 50))

    model = ScriptedModel(reply, max_output=50)
    thinker = covey.ModelAgent("thinker", model=model)
    spender = covey.ModelAgent("spender", model=model)

    async def pay(key):
        note("effects.txt", key)
        await asyncio.sleep(0.3)
        while os.path.exists(f"hold-{os.getpid()}"):
            await asyncio.sleep(0.05)

    @covey.agent
    async def clerk(task, ctx):
        for turn in range(3):
            await ctx.call("thinker", "Think.", name=f"think-{turn}")
            await ctx.step(f"pay-{turn}", pay, f"{ctx.key}/{turn}")
            await ctx.blackboard.shared("tally").update("turns", lambda n: n + 1, default=0)
"""
FAN = """
    orchestration:
      fan: {pattern: fan_out, items: input, agent: clerk, concurrency: 4}
"""
SINGLES, ROWS, ITEMS = 12, 24, 12


async def test_no_run_is_lost_no_effect_is_repeated_and_the_budget_holds(
    tmp_path, settings, postgres
):
    pools = {"desk": {"agent": "clerk", "capacity": 6}, "till": {"agent": "spender", "capacity": 1}}
    files = {"agents/a.py": AGENTS, "workflows/fan.yaml": FAN, "calls.txt": "", "effects.txt": ""}
    write_project(tmp_path, settings | {"lease": LEASE, "pools": pools}, files)

    def lines(name):
        return [line.split() for line in (tmp_path / name).read_text().splitlines()]

    async def signal_as_it_pays(worker, number):
        """Returns the key of the effect that the signal interrupts."""

        def paid():
            return [key for key, pid in lines("effects.txt") if pid == str(worker.pid)]

        (hold := tmp_path / f"hold-{worker.pid}").touch()
        before = len(paid())
        await until(lambda: len(paid()) > before)
        worker.send_signal(number)
        hold.unlink()
        return paid()[before]

    thawed = asyncio.Event()

    async def late_run(client):
        """The crash must meet work, however much got done during the freeze."""
        await thawed.wait()
        return await client.run("clerk")

    with workers(tmp_path, 3, "--slots", "6") as (killed, frozen, _):
        async with covey.Runtime.load(tmp_path) as client:
            work = asyncio.gather(
                client.batch("till", [SPEND] * 99, budget={"tokens": 30 * TOKENS_A_CALL}),
                client.batch("desk", range(ROWS), id="batch"),
                client.run("fan", input=[*range(ITEMS)], id="fan"),
                *(client.run("clerk") for _ in range(SINGLES - 1)),
                late_run(client),
            )
            await signal_as_it_pays(killed, signal.SIGKILL)
            in_doubt = await signal_as_it_pays(frozen, signal.SIGSTOP)
            await asyncio.sleep(3 * LEASE)
            # The last worker may have had no slot yet. A run that nobody took would just go on.
            while [in_doubt] not in [each.data["args"] for each in await client.approvals()]:
                await asyncio.sleep(0.1)
            frozen.send_signal(signal.SIGCONT)
            thawed.set()
            await asyncio.to_thread(postgres.stop)
            assert not work.done()
            await asyncio.to_thread(postgres.start)
            capped, *others = await work

            assert {outcome.status for outcome in others} <= {"completed", "waiting"}
            questions = await client.approvals()
            assert {each.kind for each in questions} == {"unknown_outcome"}
            assert len(questions) >= 2
            assert max(Counter(key for key, _ in lines("effects.txt")).values()) == 1

            # A person looks at what was really paid, and answers by that.
            for question in questions:
                was_paid = question.data["args"][0] in dict(lines("effects.txt"))
                answer = client.reject(question.id, data="paid") if was_paid else None
                await (answer or client.approve(question.id))
            assert (await client.batch("desk", range(ROWS), id="batch")).status == "completed"
            runs = [info for info in await client.runs() if capped.run not in info.run]
            turns = await client.blackboard("tally").get("turns")
            problems = {(await client.verify(info.run)).problem for info in runs}

    assert Counter(info.status for info in runs) == {"completed": SINGLES + ROWS + ITEMS + 2}
    keys = [key for key, _ in lines("effects.txt")]
    assert len(keys) == len(set(keys)) == turns == 3 * (SINGLES + ROWS + ITEMS)
    assert (capped.error.kind, problems) == ("budget", {None})
    assert 20 <= sum(agent == "spender" for agent, _ in lines("calls.txt")) <= 30
