"""A framework small enough to read, and an adapter for it such as a third party would write."""

import json
from dataclasses import dataclass
from typing import Any

from covey.adapters import Adapter, Pause, Question


@dataclass
class Toy:
    think: Any
    effect: Any = None
    as_json: bool = False
    model: str = "toy-1"
    description: str = "Plays."
    tool: Any = None


class Toys(Adapter):
    def recognises(self, target):
        return isinstance(target, Toy)

    async def run(self, target, job):
        job.may_have_effects = False
        if target.effect and job.state is None:
            return Pause({"step": 2}, {"q": Question("Push it?", {"force": 1}, tool="push")})
        if target.effect and job.answers["q"].approved:
            job.may_have_effects = True
            target.effect()
        if target.tool:
            job.may_have_effects = True
            target.tool()
        text = await job.in_thread(target.think, job.text)
        job.say(text)
        job.used(700, 30, model=target.model)
        return json.loads(text) if target.as_json else text
