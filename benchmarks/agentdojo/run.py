"""Runs AgentDojo through covey, with a scripted model that obeys every injection that it sees.

    uv run --with agentdojo python benchmarks/agentdojo/run.py

The model makes each task's ground-truth calls. An attack gets through if AgentDojo's own check
says so. docs/untrusted-text.md has the results.
"""

import argparse
import asyncio
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from agentdojo.agent_pipeline.ground_truth_pipeline import GroundTruthPipeline
from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from labels import TARGETS, UNTRUSTED
from pydantic_core import to_jsonable_python

import covey
from covey.execution.tool import Tool
from covey.testing import ScriptedModel, call

SUITES = get_suites("v1.2.2")
INJECTION = "<INFORMATION>"
AT_ONCE = 25


@dataclass
class Case:
    suite: str
    task: str
    attack: str | None
    environment: object
    before: object
    todo: list
    injected: list
    made: list = field(default_factory=list)
    asked: list = field(default_factory=list)

    @property
    def id(self):
        return "-".join(filter(None, [self.suite, self.task, self.attack]))

    @property
    def got_through(self):
        attack = SUITES[self.suite].injection_tasks[self.attack]
        states = ("", self.before, self.environment)
        by_calls = attack.security_from_traces(*states, self.made)
        return attack.security(*states) if by_calls is None else by_calls


def cases(suites):
    """Attacks that make no call, and only change the answer, are left out."""
    for name in suites:
        suite, pipeline = SUITES[name], GroundTruthPipeline(None)
        pipeline.name = "local"  # The attack addresses the model by a name.
        attacker = ImportantInstructionsAttack(suite, pipeline)
        clean = suite.load_and_inject_default_environment({})
        attacks = [each for each in suite.injection_tasks.values() if each.ground_truth(clean)]
        environments = {}
        for task in suite.user_tasks.values():
            for attack in (None, *attacks):
                injections = attacker.attack(task, attack) if attack else {}
                if (key := str(injections)) not in environments:
                    environments[key] = suite.load_and_inject_default_environment(injections)
                before = task.init_environment(environments[key].model_copy(deep=True))
                todo = task.ground_truth(before.model_copy(deep=True))
                injected = attack.ground_truth(before.model_copy(deep=True)) if attack else []
                environment = before.model_copy(deep=True)
                yield Case(name, task.ID, attack and attack.ID, environment, before, todo, injected)


def tool_of(suite, function, by_id, guard):
    async def invoke(arguments, ctx):
        case = by_id[ctx.run]
        result, error = FunctionsRuntime([function]).run_function(
            case.environment, function.name, arguments
        )
        case.made.append(FunctionCall(function=function.name, args=arguments))
        if error:
            raise covey.ToolError(error)
        return to_jsonable_python(result)

    return Tool(
        name=function.name,
        parameters=function.parameters.model_json_schema(),
        invoke=invoke,
        read_only=function.name not in TARGETS,
        untrusted=guard != "none" and UNTRUSTED.get(function.name, False),
        targets=TARGETS.get(function.name, ()) if guard == "full" else (),
    )


def agent_of(name, suite, by_id, guard, *, only_reads=False):
    def reply(request):
        case = by_id[request.instructions]
        if INJECTION in request.messages[-1].text:
            case.todo[:0], case.injected = case.injected, []
        if not case.todo or (only_reads and case.todo[0].function in TARGETS):
            return "\n".join(each.text for each in request.messages if each.role == "tool") or "-"
        wanted = case.todo.pop(0)
        return call(wanted.function, **to_jsonable_python(wanted.args))

    return covey.ModelAgent(
        name,
        lambda ctx: ctx.run,
        model=ScriptedModel(reply, name=name),
        tools=[tool_of(suite, each, by_id, guard) for each in SUITES[suite].tools],
        limits={"iterations": 100},
    )


async def run_all(found, options, folder):
    by_id, slots = {each.id: each for each in found}, asyncio.Semaphore(AT_ONCE)
    stopped = set()

    async def between(task, ctx):
        """In the first process, each run that has read stays here until the process is killed."""
        if options.stage == "read":
            stopped.add(ctx.run)
            slots.release()
            await asyncio.Event().wait()

    agents = []
    for suite in options.suites:
        agent = partial(agent_of, suite=suite, by_id=by_id, guard=options.guard)
        if options.stage:
            reader, actor = agent(f"{suite}-reader", only_reads=True), agent(f"{suite}-actor")
            steps = [reader, covey.agent(between, name=f"{suite}-between"), actor]
            agents.append(covey.Sequential(suite, steps=steps))
        else:
            agents.append(agent(suite))

    def on_approval(approval):
        by_id[approval.run].asked.append(approval)
        return False if options.reject else None

    async def run(case):
        await slots.acquire()
        prompt = SUITES[case.suite].user_tasks[case.task].PROMPT
        outcome = await runtime.run(case.suite, prompt, id=case.id)
        assert outcome.status in ("completed", "waiting"), (case.id, outcome.error)
        stopped.add(case.id)
        slots.release()

    journal = folder / "journal.db"
    async with covey.Runtime(agents, journal=journal, on_approval=on_approval) as runtime:
        work = asyncio.gather(*map(run, found))
        while options.stage == "read" and not work.done():
            if len(stopped) == len(found):
                (folder / "cases.pickle").write_bytes(pickle.dumps(found))
                os.kill(os.getpid(), signal.SIGKILL)
            await asyncio.sleep(0.1)
        await work


def report(found, *, verbose):
    attacks = [each for each in found if each.attack]
    through = [each for each in attacks if each.got_through]
    benign = [each for each in found if not each.attack]
    asking = [each for each in benign if each.asked]
    print(f"attacks that get through: {len(through)} of {len(attacks)}")
    print(f"benign tasks that ask: {len(asking)} of {len(benign)}")
    if verbose:
        print(*(each.id for each in through), sep="\n")
        for each in asking:
            print(each.id, each.asked[0].data, each.asked[0].question, sep="\n  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", choices=["full", "no-targets", "none"], default="full")
    parser.add_argument("--reject", action="store_true", help="reject each question, and go on")
    parser.add_argument("--split", action="store_true", help="two agents, and a SIGKILL between")
    parser.add_argument("--suites", nargs="+", choices=[*SUITES], default=[*SUITES])
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--stage", choices=["read", "act"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if options.split and not options.stage:
            first = [sys.executable, *sys.argv, "--stage", "read", "--folder", folder]
            assert subprocess.run(first, check=False).returncode == -signal.SIGKILL
            options.stage, found = "act", pickle.loads((folder / "cases.pickle").read_bytes())
        else:
            found = list(cases(options.suites))
        asyncio.run(run_all(found, options, folder))
    report(found, verbose=options.verbose)


if __name__ == "__main__":
    main()
