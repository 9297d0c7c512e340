import base64

from pydantic import BaseModel

import covey
from tests.adapters.support import snippet
from tests.emulator import Say

PICTURE = covey.File(
    "dot.png",
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
        "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
    ),
)


class Place(BaseModel):
    city: str
    scores: list[float]


class Pushing:
    """For a suite's class: its model calls `push` once if it can, and uses an output tool."""

    def say(self, seen, text):
        if "push" in seen.tools and not any(each.call_id for each in seen.messages):
            return Say(calls=[("push", {"branch": "main"})])
        if outputs := {"Place", "final_result"} & set(seen.tools):
            return Say(calls=[(outputs.pop(), text)])
        return Say(text)


def told(emulator):
    """The tools' results in the last request."""
    return "\n".join(each.text for each in emulator.requests[-1].messages if each.call_id)


def run_snippet(heading):
    names = {"__name__": __name__}
    exec(snippet(heading), names)
    return names
