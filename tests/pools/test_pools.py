import asyncio
from collections import Counter

import pytest

import covey
from covey.testing import ScriptedModel
from tests.support import covey_command, covey_json, until, write_files

pytestmark = pytest.mark.both_stores

echo = covey.agent(lambda task: task.input, name="echo")


class Desk:
    """An agent that counts the tasks at it, and lets them go when it is open."""

    name, description = "desk", ""

    def __init__(self, is_open=True):
        self.seen, self.present, self.most, self.open = [], 0, 0, asyncio.Event()
        if is_open:
            self.open.set()

    async def run(self, task, ctx):
        self.seen.append(task.input)
        self.present += 1
        self.most = max(self.most, self.present)
        try:
            await asyncio.sleep(0.005)
            await self.open.wait()
        finally:
            self.present -= 1
        return task.input


async def use_of(runtime, condition):
    while not condition(use := (await runtime.pools())[0]):
        await asyncio.sleep(0.01)
    return use


@pytest.mark.slow
async def test_a_pool_holds_its_capacity_across_runtimes_and_shows_its_use(runtime):
    desk = Desk(is_open=False)
    made = [runtime(covey.Pool("p", agent=desk, capacity=3)) for _ in range(2)]

    runs = asyncio.gather(*(each.run("p", input=n) for each in made for n in range(6)))
    use = await use_of(made[0], lambda use: (use.running, use.waiting) == (3, 9))
    desk.open.set()

    assert [outcome.result for outcome in await runs] == [*range(6)] * 2
    assert (desk.most, use.agent, use.size, use.processes) == (3, "desk", 3, 2)
    await use_of(made[0], lambda use: use.processes == 0)


async def test_high_priority_goes_first_and_starves_nobody(runtime):
    desk = Desk()
    swarm = covey.Strategy("s", routes=[covey.Pool("p", agent=desk, capacity=1)])
    tasks = [{"priority": each} for each in ["low"] * 3 + ["normal"] * 8 + ["HIGH "] * 32]

    assert (await runtime(swarm).batch("s", tasks)).status == "completed"

    order = "".join(task["priority"][0] for task in desk.seen)
    assert order == ("H" * 16 + "nnnnl") * 2 + "l"


async def test_separate_runs_queue_by_their_priority_too(runtime):
    desk = Desk(is_open=False)
    made = runtime(covey.Strategy("s", routes=[covey.Pool("p", agent=desk, capacity=1)]))
    handles = []
    for count, priority in enumerate(["low", "low", "high"], 1):
        handles.append(await made.start("s", input=count, labels={"priority": priority}))
        await use_of(made, lambda use, count=count: use.running + use.waiting == count)

    desk.open.set()
    await asyncio.gather(*handles)

    assert desk.seen == [1, 3, 2]


async def test_routes_share_a_priority_by_weight(runtime):
    pools = [covey.Pool(name, agent=echo, capacity=50) for name in ("big", "small", "rest")]
    routes = [
        {"priority": "high", "pool": "big", "weight": 3},
        {"priority": "high", "pool": "small"},
        "rest",
    ]
    made = runtime(*pools, covey.Strategy("s", routes=routes))

    await made.batch("s", [{"priority": "high"}] * 200 + [{"priority": "low"}, {}], id="b")

    counts = Counter(info.agent for info in await made.runs(labels={"batch": "b"}))
    assert 130 < counts["big"] < 170
    assert (counts["big"] + counts["small"], counts["rest"]) == (200, 2)


async def test_a_task_without_a_route_fails_alone_and_says_why(runtime):
    route = {"priority": "high", "pool": covey.Pool("p", agent=echo, capacity=2)}
    made = runtime(covey.Strategy("s", routes=[route]))

    outcome = await made.batch("s", [{"priority": each} for each in ("high", "hihg", "low")])

    assert (outcome.result["completed"], outcome.result["failed"]) == (1, 2)
    errors = {key: str(each.error) async for key, each in made.results(outcome.run)}
    assert errors["2"] == 'unknown priority "hihg". Did you mean "high"?'
    assert errors["3"].startswith('"s" has no route for the priority "low".')


async def test_a_task_stays_in_its_pool_when_the_routes_change(runtime):
    @covey.agent
    async def gate(task, ctx):
        await ctx.approve("Go?")
        return ctx.key

    pools = [covey.Pool(name, agent=gate, capacity=1) for name in "ab"]
    before = covey.Strategy("s", routes=["a"])
    after = covey.Strategy("s", routes=["b", {"priority": "low", "pool": "a"}])
    waiting = await runtime(*pools, before).run("s", id="r")

    assert (await runtime(*pools, after).approve(waiting.approvals[0].id)).result == "r/s/a"


async def test_a_task_that_waits_for_a_person_gives_up_its_slot_and_queues_again(runtime):
    desk, answer = Desk(is_open=False), asyncio.Event()

    @covey.agent
    async def clerk(task, ctx):
        if task.input == "asks":
            await ctx.approve("Go?")
        return await desk.run(task, ctx)

    async def on_approval(approval):
        return await answer.wait()

    made = runtime(covey.Pool("p", agent=clerk, capacity=1), on_approval=on_approval)
    first = await made.start("p", input="asks")
    while not await made.approvals():
        await asyncio.sleep(0.01)
    second = await made.start("p", input="works")
    await until(lambda: desk.seen)
    answer.set()
    await use_of(made, lambda use: use.waiting == 1)
    desk.open.set()

    assert [(await each).status for each in (first, second)] == ["completed"] * 2
    assert (desk.seen, desk.most) == (["works", "asks"], 1)


async def test_a_task_may_call_its_own_pool_and_a_cancelled_one_frees_its_slot(runtime):
    @covey.agent
    async def nested(task, ctx):
        if task.input == "hangs":
            await asyncio.Event().wait()
        return (await ctx.call("p", input=task.input - 1)).result if task.input else "bottom"

    made = runtime(covey.Pool("p", agent=nested, capacity=1))
    hanging = [await made.start("p", input="hangs") for _ in range(2)]
    await use_of(made, lambda use: (use.running, use.waiting) == (1, 1))
    for handle in reversed(hanging):
        await made.cancel(handle.id)

    assert (await made.run("p", input=2)).result == "bottom"


@pytest.mark.slow
async def test_a_pool_shrinks_when_idle_and_grows_when_busy_within_its_bounds(runtime):
    desk = Desk(is_open=False)
    made = runtime(covey.Pool("p", agent=desk, capacity=24, minimum=8, scaling={"cooldown": 0}))
    handles = [await made.start("p")]
    await use_of(made, lambda use: use.size == 8)

    handles += [await made.start("p") for _ in range(7)]
    await use_of(made, lambda use: (use.size, use.running) == (10, 8))
    handles += [await made.start("p") for _ in range(22)]
    await use_of(made, lambda use: (use.size, use.running, use.waiting) == (24, 24, 6))

    desk.open.set()
    await asyncio.gather(*handles)


async def test_a_rate_limit_halves_a_pool_and_the_cooldown_keeps_it_there(runtime):
    desk = Desk(is_open=False)
    refusals = [covey.ModelError("slow down", kind="rate_limit", retryable=True)]

    async def reply(request):
        await desk.run(covey.Task(), None)
        return "done"

    asker = covey.ModelAgent("asker", model=ScriptedModel(lambda _: (refusals or [reply]).pop()))
    made = runtime(covey.Pool("p", agent=asker, capacity=8))
    batch = asyncio.ensure_future(made.batch("p", ["a"] * 24))
    await use_of(made, lambda use: use.size == 4)
    desk.open.set()

    assert (await batch).result["completed"] == 24
    assert (await made.pools())[0].size == 4


def spenders(budget):
    reply = covey.Reply(covey.Message("assistant", "ok"), usage=covey.Usage(50, 50))
    agent = covey.ModelAgent("a", model=ScriptedModel(lambda _: reply, max_output=50))
    routes = [
        {"priority": "low", "pool": covey.Pool("cheap", agent=agent, capacity=4)},
        covey.Pool("main", agent=agent, capacity=4),
    ]
    return covey.Strategy("s", routes=routes, budget={"tokens": budget}, shares={"cheap": 0.1})


@pytest.mark.slow
async def test_a_pool_that_has_used_its_share_stops_and_the_others_go_on(runtime):
    tasks = [{"priority": each} for each in ["low", "high"] * 20]

    stopped = await runtime(spenders(5000)).batch("s", tasks, id="b")

    assert stopped.error.message.startswith('the share of the pool "cheap" cannot cover')
    done = Counter(info.agent for info in await runtime().runs(status="completed"))
    assert (done, stopped.usage.tokens) == ({"main": 20, "cheap": 5}, 2500)
    again = await runtime(spenders(5000)).batch("s", tasks, id="b")
    assert (again.error.kind, again.usage.tokens) == ("budget", 2500)
    more = await runtime(spenders(5000)).batch("s", tasks, id="b", budget={"tokens": 30_000})
    assert (more.status, more.usage.tokens) == ("completed", 4000)


async def test_one_budget_covers_all_the_pools(runtime):
    stopped = await runtime(spenders(1000)).batch("s", [{}] * 30)

    assert stopped.error.message.startswith('the budget of "s" cannot cover')
    assert (stopped.usage.tokens, stopped.result["completed"]) == (1000, 10)


PROJECT = {
    "agents/a.py": """
        import covey

        @covey.agent
        def double(task):
            return task.input["n"] * 2
    """,
    "covey.yaml": """
        pools:
          fast: {agent: double, capacity: 5, minimum: 2}
        strategies:
          swarm: {routes: [fast]}
    """,
    "rows.jsonl": '{"n": 1}\n{"n": 2, "priority": "high"}\n',
}


@pytest.mark.slow
def test_pools_are_declared_in_yaml_and_listed(tmp_path):
    write_files(tmp_path, PROJECT)

    done = covey_command(tmp_path, "batch", "swarm", "rows.jsonl", "--out", "out.csv")

    assert "2 completed" in done.stderr
    assert [line.split(",")[0] for line in (tmp_path / "out.csv").read_text().split()][1:] == [
        *"12"
    ]
    kinds = {each["name"]: each["kind"] for each in covey_json(tmp_path, "agents")}
    assert kinds == {"double": "function", "fast": "pool", "swarm": "strategy"}
    row = covey_command(tmp_path, "pools").stdout.splitlines()[1]
    assert row.split() == ["fast", "double", "0%", "0", "0", "5", "2", "to", "5", "0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("minimum: 2", "minimum: 9", "covey.yaml:2: pools.fast.minimum: should be at most"),
        ("agent: double", "agent: swarm", "a cycle: swarm -> fast -> swarm"),
        ("capacity", "capcity", 'Did you mean "capacity"?'),
        ("agent: double", "agent: duoble", 'covey.yaml:2: unknown agent "duoble"'),
        ("[fast]", "[fsat]", 'covey.yaml:4: unknown agent "fsat". Did you mean "fast"?'),
        ("[fast]", "[double]", '"double" is an agent, but not a pool'),
        ("[fast]", "[fast], shares: {slow: 0.5}", "strategies.swarm.shares.slow: unknown pool"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(tmp_path, old, new, message):
    write_files(tmp_path, PROJECT | {"covey.yaml": PROJECT["covey.yaml"].replace(old, new)})

    done = covey_command(tmp_path, "batch", "swarm", "rows.jsonl")

    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
