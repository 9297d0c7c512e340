"""Random trees of agents, faults, approvals and restarts. COVEY_TREES sets how many."""

import asyncio
import contextlib
import copy
import os
import random
import sqlite3
from collections import Counter
from dataclasses import dataclass, field

import pytest

import covey
from covey.testing import ScriptedModel, call

TREES = int(os.environ.get("COVEY_TREES", 6))
LEAVES = ["effect", "effect", "gate", "refusal", "fault"]
BRANCHES = ["in order", "together", "model", "model", "retried"]


@dataclass
class World:
    """All that lies outside the journal."""

    effects: list = field(default_factory=list)
    model_calls: list = field(default_factory=list)
    tokens: int = 0
    stumbled: set = field(default_factory=set)

    def stumbles(self, at):
        """True the first time only: a fault that goes away."""
        return at not in self.stumbled and not self.stumbled.add(at)


def grow(rng, leaves, branches, name="n", depth=0):
    if depth == 3 or (depth and rng.random() < 0.35):
        return {"name": name, "kind": rng.choice(leaves)}
    children = [
        grow(rng, leaves, branches, f"{name}{n}", depth + 1) for n in range(rng.randint(1, 3))
    ]
    return {"name": name, "kind": rng.choice(branches), "children": children}


def by_name(tree):
    nodes = {tree["name"]: tree}
    for child in tree.get("children", []):
        nodes |= by_name(child)
    return nodes


def build(tree, world, journal, rng):  # noqa: C901 (each agent is a closure over the world)
    nodes = by_name(tree)

    async def jitter():
        await asyncio.sleep(rng.choice([0, 0, 0.001, 0.004]))

    async def effect(name: str) -> str:
        await jitter()
        world.effects.append(name)
        await jitter()
        return f"did {name}"

    def fault():
        raise OSError("always down")

    @covey.agent
    async def node(task, ctx):
        name = task.prompt
        kind, children = nodes[name]["kind"], [c["name"] for c in nodes[name].get("children", [])]
        if kind == "model":
            return (await ctx.call("thinker", name)).result
        if kind == "together":
            outcomes = await asyncio.gather(*(ctx.call("node", child) for child in children))
            return [outcome.result for outcome in outcomes]
        if kind in ("in order", "retried"):
            retry = {"max_attempts": 2, "initial_delay": 0}
            agent = "clumsy" if kind == "retried" else "node"
            return [(await ctx.call(agent, child, retry=retry)).result for child in children]
        if kind in ("gate", "refusal") and not (await ctx.approve(kind, check=False)).approved:
            return "refused"
        if kind == "fault":
            with contextlib.suppress(covey.StepError):
                await ctx.step("fault", fault, read_only=True)
        return await ctx.step("effect", effect, name)

    @covey.agent
    async def clumsy(task, ctx):
        result = (await ctx.call("node", task.prompt)).result
        if world.stumbles(("agent", task.prompt)):
            raise OSError("stumbled after the work was done")
        return result

    async def think(request):
        name, turn = request.messages[0].text, len(request.messages)
        if name[-1] in "n0" and world.stumbles((name, turn)):
            return covey.ModelError("overloaded", retryable=True)
        await jitter()
        if turn == 1:
            calls = [
                call("delegate", agent="node", prompt=c["name"]) for c in nodes[name]["children"]
            ]
            return [*calls, call("guarded", name=f"{name} signed")]
        return " ".join(message.text for message in request.messages[2:])

    class Billing(ScriptedModel):
        async def reply(self, request, listener):
            reply = await super().reply(request, listener)
            world.tokens += reply.usage.tokens
            return reply

    async def log(call, proceed):
        if call.action == "model":
            world.model_calls.append(call.ctx.key.partition("/")[2])
        return await proceed(call)

    guarded = covey.tool(effect, name="guarded", approval=True)
    thinker = covey.ModelAgent("thinker", tools=[guarded], agents=["node"])
    return covey.Runtime(
        [node, clumsy, thinker],
        model=Billing(think, max_output=400),
        journal=journal,
        middleware=[log],
        retry={"initial_delay": 0},
        limits={"concurrency": rng.choice([1, 3, 100])},
    )


def verdict(asked, world):
    if asked.kind != "unknown_outcome":
        return covey.Answer(asked.question != "refusal")
    name = asked.data.get("name") or asked.data["args"][0]
    return covey.Answer(False, data=f"did {name}") if name in world.effects else covey.Answer(True)


async def answer(runtime, approvals, world):
    for asked in approvals:
        said = verdict(asked, world)
        await (runtime.approve if said.approved else runtime.reject)(
            asked.id, data=said.data, resume=False
        )


def crash_at(runtime, countdown, world, journal, into):
    """A crash leaves the journal and the world as they are at one instant. Keep copies of both."""
    left = []

    def on_event(event):
        nonlocal countdown
        if (countdown := countdown - 1) == 0:
            with (
                contextlib.closing(sqlite3.connect(journal)) as source,
                contextlib.closing(sqlite3.connect(into)) as target,
            ):
                source.backup(target)
            left.append(copy.deepcopy(world))
            runtime.interrupt()
            runtime.interrupt()

    runtime.subscribe(on_event)
    return left


@pytest.mark.parametrize("seed", range(TREES))
async def test_restarts_change_no_result_repeat_no_work_and_overshoot_no_budget(seed, tmp_path):
    rng = random.Random(seed)
    tree, calm = grow(rng, LEAVES, BRANCHES), World()
    async with build(tree, calm, ":memory:", rng) as runtime:
        expected = await runtime.run("node", "n")
        while expected.status == "waiting":
            await answer(runtime, expected.approvals, calm)
            expected = await runtime.resume(expected.run)
    assert expected.status == "completed"

    world, journal, cap = World(), tmp_path / "0.db", rng.choice([500, 2000, 10**6])
    for life in range(1, 200):
        async with build(tree, world, journal, rng) as runtime:
            events = await runtime.events("r") if life > 1 else []
            recorded = {e.step for e in events if isinstance(e, covey.events.StepCompleted)}
            made, next_journal = len(world.model_calls), tmp_path / f"{life}.db"
            pending = await runtime.approvals()
            await answer(runtime, rng.sample(pending, min(len(pending), rng.randint(1, 4))), world)
            countdown = rng.randint(1, 40) if life < 12 and rng.random() < 0.7 else -1
            left = crash_at(runtime, countdown, world, journal, next_journal)
            outcome = await runtime.run("node", "n", id="r", budget={"tokens": cap})
            if outcome.status == "completed" and not left:
                real_calls = len(world.model_calls)
                assert (await runtime.replay("r")).differences == []
                del world.model_calls[real_calls:]  # A replay runs the middleware too.

        assert not recorded & set(world.model_calls[made:])
        assert max(world.tokens, outcome.usage.tokens) <= cap
        if left:
            world, journal = left[0], next_journal
        elif outcome.status == "failed":
            assert outcome.error.kind == "budget"
            cap *= 2
        elif outcome.status == "completed":
            break

    assert (outcome.status, outcome.result) == ("completed", expected.result)
    assert sorted(world.effects) == sorted(calm.effects)


# Ordinary trouble: no crash is needed for any of these to pay twice.

TROUBLES = ["none", "gate", "dropped", "reported", "tool timeout", "step timeout"]
CALLERS = ["in order", "together", "model", "retried", "fallback"]
TIMEOUT = 0.05


@dataclass
class Ledger(World):
    """What was paid, and how often a person has let each payment be made."""

    allowed: Counter = field(default_factory=Counter)
    gates: Counter = field(default_factory=Counter)
    deploys: int = 0


def troubled(nodes, world, journal):  # noqa: C901 (each agent is a closure over the world)
    async def pay(name: str) -> str:
        world.effects.append(name)
        kind = nodes[name]["kind"]
        if kind in ("dropped", "reported") and world.stumbles(name):
            raise ConnectionResetError
        if kind.endswith("timeout") and world.stumbles(name):
            await asyncio.sleep(1000)
        return "paid"

    tools = {
        "reported": covey.tool(pay, on_interrupt="report"),
        "tool timeout": covey.tool(pay, timeout=TIMEOUT),
    }

    def worded(name):
        """Every deploy rewords some of the prompts."""
        return name + "." * (world.deploys * name.endswith("1"))

    async def payer(task, ctx):
        name = task.prompt.rstrip(".")
        return await ctx.call_tool(tools.get(nodes[name]["kind"], covey.tool(pay)), {"name": name})

    async def node(task, ctx):
        name = task.prompt.rstrip(".")
        kind = nodes[name]["kind"]
        children = [worded(child["name"]) for child in nodes[name].get("children", [])]
        if kind == "gate":
            await ctx.approve("Pay?", data=name)
        if kind == "together":
            await asyncio.gather(*(ctx.call("node", child) for child in children))
        elif kind in CALLERS:
            agent = {"in order": "node", "retried": "clumsy"}.get(kind, kind)
            for child in children:
                await ctx.call(agent, child, retry={"max_attempts": 2, "initial_delay": 0})
        else:
            await ctx.call(
                {"reported": "insister", "step timeout": "timed"}.get(kind, "payer"), name
            )

    async def clumsy(task, ctx):
        await ctx.call("node", task.prompt)
        if world.stumbles(("agent", task.prompt.rstrip("."))):
            raise OSError("stumbled after the work was done")

    def insist(request):
        """Sends its one call again after every error."""
        prompt, last = request.messages[0].text.rsplit("\n", 1)[-1], request.messages[-1]
        if last.role == "tool" and not last.is_error:
            return "done"
        if request.agent == "insister":
            return call("pay", name=prompt)
        return call("delegate", agent="clumsy", prompt=prompt)

    timed = [{"agent": "payer", "timeout": TIMEOUT}]
    return covey.Runtime(
        [
            node,
            payer,
            clumsy,
            covey.ModelAgent("model", agents=["clumsy"]),
            covey.ModelAgent("insister", tools=[tools["reported"]]),
            covey.Sequential("timed", agents=timed, fallback={"agent_timeout": "payer"}),
            covey.Sequential("fallback", agents=["clumsy"], fallback={"agent_error": "node"}),
        ],
        model=ScriptedModel(insist),
        limits={"depth": 50},
        journal=journal,
    )


async def decide(runtime, asked, world, rng):
    """A person who mostly looks at the ledger, but sometimes says yes or gives up."""
    if asked.kind == "gate":
        world.gates[asked.data if asked.question == "Pay?" else None] += 1
        return await runtime.approve(asked.id, resume=False)
    name, roll = asked.data["name"], rng.random()
    if roll < 0.2 or name not in world.effects:
        world.allowed[name] += 1
        return await runtime.approve(asked.id, resume=False)
    return await runtime.reject(asked.id, data="paid" if roll < 0.9 else None, resume=False)


async def fork_somewhere(runtime, run, world, rng):
    """Whoever forks asks for the payments from there on to be made again, but opens no gate."""
    events = await runtime.events(run)
    starts = [e for e in events if isinstance(e, covey.events.StepStarted)]
    chosen = rng.choice(starts).step
    first = min(e.seq for e in starts if f"{e.step}/".startswith(f"{chosen}/"))
    ended = {e.step for e in events if isinstance(e, covey.events.StepCompleted) and e.seq < first}
    kept = {e.input["name"] for e in starts if e.name == "pay" and e.input and e.step in ended}
    world.allowed.update(set(world.effects) - kept)
    return await runtime.fork(run, chosen)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(TREES))
async def test_no_effect_happens_twice_without_a_persons_yes(seed, tmp_path):
    rng = random.Random(seed)
    nodes, world = by_name(grow(rng, TROUBLES, CALLERS)), Ledger()
    run, outcome, forks = "r", None, rng.randint(0, 2)

    for _ in range(500):
        world.deploys += rng.random() < 0.2
        async with troubled(nodes, world, tmp_path / "journal.db") as runtime:
            for asked in await runtime.approvals(run) if outcome else ():
                await decide(runtime, asked, world, rng)
            if outcome is None:
                outcome = await runtime.run("node", "n", id=run)
            elif outcome.status == "completed":
                forks -= 1
                outcome = await fork_somewhere(runtime, run, world, rng)
            else:
                changed = outcome.error is not None and outcome.error.kind == "changed"
                outcome = await runtime.resume(run, keep_all=changed)
            run = outcome.run

        paid = Counter(world.effects)
        assert {name: n for name, n in paid.items() if n > 1 + world.allowed[name]} == {}
        gated = (name for name in paid if nodes[name]["kind"] == "gate")
        assert [name for name in gated if paid[name] > world.gates[name]] == []
        if outcome.status == "completed" and not forks:
            break

    assert outcome.status == "completed"
    assert set(world.effects) == {name for name, each in nodes.items() if "children" not in each}
