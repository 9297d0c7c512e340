"""covey as the server for the MCP conformance suite. It prints its url."""

import logging
import socket

import uvicorn

import covey
from covey.server import Server

TOKEN = "conformance-suite-token"
PNG = b"\x89PNG\r\n\x1a\n"


@covey.agent
async def test_simple_text(task, ctx):
    """Answers with text."""
    return "This is a simple text response for testing."


@covey.agent
async def test_error_handling(task, ctx):
    """Fails."""
    raise covey.ToolError("This tool intentionally returns an error for testing")


@covey.agent
async def test_tool_with_progress(task, ctx):
    """Takes three steps."""
    return [await ctx.step(f"part-{n}", str, n) for n in range(3)]


@covey.tool(read_only=True)
def chart():
    """Draws a chart."""
    return covey.File("chart.png", PNG)


@covey.agent
async def test_image_content(task, ctx):
    """Answers with an image."""
    return await ctx.call_tool(chart, {})


@covey.agent
async def test_logging_tool(task, ctx):
    """Logs, which must not reach the client."""
    logging.getLogger("covey").warning("a line in the server's log")
    return "Logged."


@covey.agent
async def test_streaming_elicitation(task, ctx):
    """Asks a person, which must not become a request to the client."""
    await ctx.approve("Go on?")


def with_token(app):
    """The suite has no way to send a token, and covey has no way to do without."""

    async def authorized(scope, receive, send):
        if scope["type"] == "http":
            scope["headers"] = [*scope["headers"], (b"authorization", f"Bearer {TOKEN}".encode())]
        await app(scope, receive, send)

    return authorized


if __name__ == "__main__":
    agents = [test_simple_text, test_error_handling, test_tool_with_progress]
    agents += [test_image_content, test_logging_tool, test_streaming_elicitation]
    with covey.Runtime(agents, journal=":memory:") as runtime:
        app = with_token(Server(runtime, token=TOKEN))
        listener = socket.create_server(("127.0.0.1", 0))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
