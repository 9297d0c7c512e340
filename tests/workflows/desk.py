"""Workflow files with stand-in agents. Every outcome must also replay without a difference."""

import asyncio
import inspect
from collections import defaultdict

import covey
from tests.support import write_files


async def hang(task):
    await asyncio.Event().wait()


def fail(task):
    raise covey.CoveyError("down")


def in_turn(*answers):
    """Gives each answer once, and the last from then on."""
    left = list(answers)

    async def answer(task):
        return await _said(left.pop(0) if len(left) > 1 else left[0], task)

    return answer


def gated(answer):
    async def ask(task, ctx):
        await ctx.approve("Go on?")
        return answer

    return ask


def detours(outcome):
    return [(each.step, each.action, each.reason, each.to) for each in outcome.detours]


async def _said(answer, task):
    said = answer(task) if callable(answer) else answer
    return await said if inspect.isawaitable(said) else said


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.runtimes = []
        self.calls = []
        self.tasks = defaultdict(list)

    def load(self, yaml, names="", settings=None, **answers):
        """Each of `names` returns its name in capitals.

        An answer is a value, a function of the task, or a whole agent: a function of task and ctx.
        """
        write_files(self.folder, {"workflows/flows.yaml": yaml})
        self.runtime = covey.Runtime.load(
            self.folder, **{"journal": ":memory:", **(settings or {})}
        )
        self.runtimes.append(self.runtime)
        for name, answer in ({name: name.upper() for name in names.split()} | answers).items():
            self.runtime.add(self._agent(name, answer))

    def flow(self, keys, names="", settings=None, **answers):
        """Load one workflow, called `flow`, from its keys in YAML's flow style."""
        keys = " ".join(keys.split())
        self.load(f"orchestration:\n  flow: {{{keys}}}", names, settings, **answers)

    def _agent(self, name, answer):
        if isinstance(answer, covey.Agent):
            return answer
        if callable(answer) and "ctx" in inspect.signature(answer).parameters:
            return covey.agent(answer, name=name)

        async def agent(task, ctx):
            async def work():
                self.calls.append(name)
                self.tasks[name].append(task)
                return await _said(answer, task)

            return await ctx.step("work", work, read_only=True)

        return covey.agent(agent, name=name)

    def context(self, name):
        return dict(self.tasks[name][-1].context)

    async def run(self, name="flow", prompt="", **options):
        return await self._replayed(await self.runtime.run(name, prompt, **options))

    async def resume(self, outcome, **options):
        return await self._replayed(await self.runtime.resume(outcome.run, **options))

    async def approve(self, outcome, **options):
        return await self._replayed(await self.runtime.approve(outcome.approvals[0].id, **options))

    async def reject(self, outcome, **options):
        return await self._replayed(await self.runtime.reject(outcome.approvals[0].id, **options))

    async def decisions(self, outcome):
        events = await self.runtime.events(outcome.run)
        return [each.data for each in events if getattr(each, "topic", None) == "decision"]

    async def _replayed(self, outcome):
        calls = len(self.calls)
        assert (await self.runtime.replay(outcome.run)).differences == []
        assert len(self.calls) == calls
        return outcome
