"""A strict stand-in for the providers, on loopback.

    with Emulator() as emulator:
        emulator.script(Say(calls=[("read", {"path": "a"})]), Say("Done."))
        ...  # ANTHROPIC_BASE_URL=emulator.url, or OPENAI_BASE_URL=f"{emulator.url}/v1"
        assert emulator.requests[1].messages[-1].role == "tool"

A model's name picks the rules: Claude, GPT, Gemini and DeepSeek models are held to what their
services refuse, and any other to the bare format. Under `/api/v1` it is OpenRouter. The rules are
written from the providers' documentation, and share no code with covey.
"""

from tests.emulator.prices import bill
from tests.emulator.script import Call, Fail, Raw, Said, Say, Seen
from tests.emulator.server import Emulator

__all__ = ["Call", "Emulator", "Fail", "Raw", "Said", "Say", "Seen", "bill"]
