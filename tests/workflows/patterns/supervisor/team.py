"""A supervisor whose roles are functions."""

import covey

SCORES = {"correctness": 0.9, "completeness": 0.8, "clarity": 0.7}


def subtask(id, *depends_on, agent="worker"):
    return {"id": id, "description": f"Do {id}.", "agent": agent, "depends_on": depends_on}


def in_turn(answers, number):
    """The last answer stands for all later ones. An exception is raised."""
    answer = answers[min(number, len(answers)) - 1]
    if isinstance(answer, Exception):
        raise answer
    return answer


class Team:
    """`verdicts` are the critic's on each subtask, in turn. `calls` has every task, by agent."""

    def __init__(self, *plans, verdicts=None, reviews=(True,), work=None):
        self.calls = {"planner": [], "worker": [], "critic": [], "reviewer": []}
        self._plans, self._verdicts, self._reviews = plans, verdicts or {}, reviews
        self._work = work

    def supervisor(self, **keys):
        roles = {name: self.agent(name) for name in ("planner", "critic", "reviewer")}
        return covey.Supervisor("boss", **{"workers": [self.agent("worker")]} | roles | keys)

    def agent(self, name):
        async def act(task, ctx):
            self.calls[name].append(task)
            return await getattr(self, f"_{name}")(task, ctx)

        return covey.agent(act, name=name, description=f"The {name}.")

    @property
    def worked(self):
        return [task.prompt.split()[1].rstrip(".") for task in self.calls["worker"]]

    async def _planner(self, task, ctx):
        plan = in_turn(self._plans, len(self.calls["planner"]))
        return {"subtasks": plan} if isinstance(plan, list) else plan

    async def _worker(self, task, ctx):
        id = self.worked[-1]
        return await self._work(id, ctx) if self._work else f"{id}{self.worked.count(id)}"

    async def _critic(self, task, ctx):
        id, attempt = task.input["subtask"].split()[1].rstrip("."), task.input["attempt"]
        verdict = in_turn(self._verdicts.get(id, ["APPROVE"]), attempt)
        return SCORES | {"verdict": verdict, "feedback": f"note {attempt}"}

    async def _reviewer(self, task, ctx):
        approved = in_turn(self._reviews, len(self.calls["reviewer"]))
        return {"approved": approved, "quality_score": 0.6, "justification": "Why.", "answer": "42"}


def statuses(outcome):
    return {id: each["status"] for id, each in outcome.result["subtasks"].items()}
