"""Calls models as the runtime does, with every provider pointed at the emulator."""

from dataclasses import dataclass, field
from pathlib import Path

from covey.models import Models, ProviderSettings
from covey.types.messages import Message, Reply, Request, ToolSpec
from covey.types.secrets import Secrets
from covey.types.usage import Usage
from tests.emulator import Emulator, Seen

CLAUDE = "anthropic/claude-sonnet-5-6"
GPT = "openai/gpt-6.2-sol"
OPEN = "lab/qwen3:8b"
ROUTED = "openrouter/anthropic/claude-sonnet-5.6"
BEDROCK = "bedrock/global.anthropic.claude-sonnet-5-6"
FORMATS = [CLAUDE, GPT, OPEN]
EVERY = [
    *FORMATS,
    ROUTED,
    BEDROCK,
    "anthropic/claude-haiku-4-5",
    "vertex/claude-opus-5-6",
    "azure/gpt-6-luna",
    "gemini/gemini-3.8-flash",
    "minimax/MiniMax-M4",
    "ollama/qwen3:8b",
    "lab/deepseek-v4",
    "lab/kimi-k3",
]
PATHS = {
    "anthropic": "",
    "openai": "/v1",
    "openrouter": "/api/v1",
    "gemini": "/v1beta/openai",
    "minimax": "/anthropic",
    "azure": "",
    "bedrock": "",
    "vertex": "/v1",
    "ollama": "",
    "lab": "/v1",
}
READ = ToolSpec(
    "read",
    "Read a file.",
    {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}},
)
HELLO = Message("user", "Hello")


@dataclass
class RecordingListener:
    beats: int = 0
    said: list[str] = field(default_factory=list)
    thought: list[str] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)

    def on_progress(self) -> None:
        self.beats += 1

    def text(self, delta: str) -> None:
        self.said.append(delta)

    def thinking(self, delta: str) -> None:
        self.thought.append(delta)

    def used(self, usage: Usage) -> None:
        self.usages.append(usage)


class ModelCaller:
    def __init__(self, emulator: Emulator, folder: Path) -> None:
        self.emulator = emulator
        self.folder = folder
        self.secrets = Secrets()
        self.listener = RecordingListener()
        self.opened: list[Models] = []
        self.models = self.build(
            {name: {"base_url": emulator.url + path} for name, path in PATHS.items()},
            {"AWS_REGION": "us-east-1", "ANTHROPIC_VERTEX_PROJECT_ID": "demo"},
            {name: f"key-for-{name}" for name in PATHS},
        )

    def build(self, providers=None, env=None, keys=None) -> Models:
        """Replace the usual set-up."""
        settings = {
            name: ProviderSettings.of(each, name) for name, each in (providers or {}).items()
        }
        self.models = Models(settings, env or {}, keys or {}, self.secrets, self.folder)
        self.opened.append(self.models)
        return self.models

    async def ask(self, model: str, *messages: Message, instructions="Be brief.", **more) -> Reply:
        self.listener = RecordingListener()
        request = Request(model, instructions, messages or (HELLO,), **more)
        return await self.models.get(model).reply(request, self.listener)

    async def sent(self, model: str, *messages: Message, **more) -> Seen:
        """The request that the emulator accepted, at the first try."""
        self.emulator.script("Fine.")
        await self.ask(model, *messages, **more)
        assert self.emulator.refusals == []
        return self.emulator.requests[-1]


def results(reply: Reply, text: str = "contents") -> list[Message]:
    """The reply's message as the journal would give it back, and a result for each call."""
    message = Message.from_json(reply.message.to_json())
    return [message, *(Message("tool", text, call_id=call.id) for call in message.calls)]
