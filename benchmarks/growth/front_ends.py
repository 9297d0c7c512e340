"""The protocols of chat front ends."""

from pathlib import Path
from typing import Any

from benchmarks.growth.agents import clerk_in, kilobyte
from benchmarks.growth.measuring import Figures, job
from benchmarks.growth.serving import client_of


def requests(thread: str) -> dict[str, tuple[str, Any]]:
    """By protocol, the path and the body that begin a thread."""
    parts = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Go."}]}
    message = {"id": "m1", "role": "user", "content": "Go."}
    return {
        "AI SDK": ("/ai-sdk/clerk", {"id": f"sdk-{thread}", "messages": [parts]}),
        "AG-UI": (
            "/ag-ui/clerk",
            {"threadId": f"ui-{thread}", "runId": "r1", "messages": [message]},
        ),
        "OpenAI Chat": (
            "/v1/chat/completions",
            {"model": "clerk", "stream": True, "messages": [message]},
        ),
    }


async def chats(folder: Path, threads: int, turns: int) -> Figures:
    figures = Figures()
    async with client_of(clerk_in(folder, turns)) as client:
        for protocol in requests(""):
            with figures.cpu(protocol):
                for thread in range(threads):
                    path, body = requests(str(thread))[protocol]
                    reply = await client.post(path, json=body)
                    assert "Done." in reply.text, reply.text
                    assert protocol == "OpenAI Chat" or kilobyte(turns - 1) in reply.text
    return figures


@job(15, "chats with a front end")
async def threads(folder: Path, count: int) -> Figures:
    return await chats(folder, threads=count, turns=1)


@job(50, "tool calls in a reply to a front end")
async def shown_calls(folder: Path, count: int) -> Figures:
    return await chats(folder, threads=1, turns=count)
