"""covey as the client of one scenario of the MCP conformance suite: `client.py URL`.

It does what a person would: calls the tools, accepts questions, and logs in when told to.
"""

import asyncio
import json
import os
import re
import shlex
import sys
import tempfile
import urllib.request
import webbrowser
from pathlib import Path

import covey
from covey.cli.app import covey as command_line
from covey.execution.context import frame_of
from covey.types.events import WaitStarted

MAX_LOGINS = 3
SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))


def fetch(url):
    with urllib.request.urlopen(url) as response:
        return response.read()


def oauth_settings(url):
    if SCENARIO == "auth/basic-cimd":
        return {"client_metadata_url": "https://conformance-test.local/client-metadata.json"}
    keys = {"private_key_pem": "private_key", "signing_algorithm": "algorithm"}
    keys |= {key: key for key in ("client_id", "client_secret", "issuer")}
    oauth = {keys[key]: value for key, value in CONTEXT.items() if key in keys}
    if SCENARIO.startswith("auth/client-credentials"):
        # These scenarios do not say the issuer, which a person would know from the registration.
        metadata = fetch(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"))
        issuer = json.loads(metadata)["authorization_servers"][0]
        oauth |= {"grant": "client_credentials", "issuer": issuer}
    return oauth or None


def example(schema):
    values = {"number": 2, "integer": 2, "boolean": True, "object": {}, "array": []}
    properties = schema.get("properties", {})
    return {key: values.get(properties[key].get("type"), "a") for key in schema.get("required", [])}


def calls_for(tools):
    if "toolCalls" in CONTEXT:
        return [(each["name"], each["arguments"]) for each in CONTEXT["toolCalls"]]
    if SCENARIO == "json-schema-2020-12-preservation":
        rich, echo = tools
        return [(echo, {"schema": tools[rich]})]
    return [(name, example(schema)) for name, schema in tools.items()]


@covey.agent
async def lister(task, ctx):
    """Lists the tools as a model would be given them."""
    tools = await frame_of(ctx).run.services.tool_lookup.tools(["suite"], ctx)
    return {tool.name.removeprefix("suite."): tool.parameters for tool in tools}


@covey.agent
async def caller(task, ctx):
    return await ctx.call_tool(task.prompt, task.input or {})


async def main():
    logins = 0

    async def finished(outcome):
        nonlocal logins
        while outcome.error and outcome.error.kind == "login" and logins < MAX_LOGINS:
            logins += 1
            words = shlex.split(re.search(r"`covey (.*?)`", outcome.error.message)[1])
            await asyncio.to_thread(command_line.main, words, standalone_mode=False)
            outcome = await runtime.resume(outcome.run)
        while outcome.questions:
            outcome = await runtime.answer(outcome.run, "accept")
        if outcome.error:
            print(outcome.error, file=sys.stderr)
        return outcome

    async def accept_in_mid_call():
        async for event in runtime.follow("call"):
            if isinstance(event, WaitStarted):
                break
        return await runtime.answer("call", "accept")

    async with covey.Runtime.load(agents=[lister, caller], journal=":memory:") as runtime:
        listed = await finished(await runtime.run("lister"))
        outcomes = [listed]
        for name, arguments in calls_for(listed.result) if listed.result else ():
            if SCENARIO == "elicitation-sep1034-client-defaults":  # An older server.
                await runtime.start("caller", f"suite.{name}", input=arguments, id="call")
                outcomes.append(await accept_in_mid_call())
                continue
            outcomes.append(await finished(await runtime.call_tool(f"suite.{name}", arguments)))
    return any(outcome.status != "completed" for outcome in outcomes)


class Browser(webbrowser.BaseBrowser):
    """The suite's authorization servers ask nothing, so following their redirects is a login."""

    def open(self, url, *_):
        return fetch(url) is not None


if __name__ == "__main__":
    webbrowser.register("redirects", None, Browser(), preferred=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOME"] = folder
        os.chdir(folder)
        url = sys.argv[1]
        server = {"url": url} | ({"oauth": oauth} if (oauth := oauth_settings(url)) else {})
        Path("covey.yaml").write_text(json.dumps({"mcp_servers": {"suite": server}}))
        sys.exit(asyncio.run(main()))
