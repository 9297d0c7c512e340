"""A server that asks its user: `mcp_asking_server.py [old]`. It adds each call to `calls`."""

import json
import os
import sys
from pathlib import Path

OLD = sys.argv[1:] == ["old"]
SCHEMA = {
    "type": "object",
    "properties": {"seats": {"type": "integer"}, "room": {"type": "string", "default": "garden"}},
    "required": ["seats", "room"],
}
FORM = {"method": "elicitation/create", "params": {"message": "Seats?", "requestedSchema": SCHEMA}}
URL = FORM | {"params": {"mode": "url", "message": "Pay.", "url": "https://pay.example/7"}}
ROUNDS = {"book": [FORM], "twice": [FORM, FORM], "pay": [URL], "roots": [{"method": "roots/list"}]}
CAPABILITIES = {"capabilities": {"tools": {}}}
UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


def reply(id, **result):
    send(id=id, result=result if OLD else {"resultType": "complete"} | result)


def finish(id, answer):
    reply(id, content=[{"type": "text", "text": json.dumps(answer)}])


def call(id, params):
    name, state = params["name"], params.get("requestState")
    with Path("calls").open("a") as calls:
        calls.write(f"{state}\n")
    done = int(state or 0)
    if done and Path("die").exists():
        Path("die").unlink()
        os._exit(7)
    if done and Path("forget").exists():
        send(id=id, error={"code": -32602, "message": "the state has expired"})
    elif OLD:
        send(id=f"for-{id}", **FORM)
    elif done < len(ROUNDS[name]):
        asked = {"inputRequests": {"q": ROUNDS[name][done]}, "requestState": str(done + 1)}
        reply(id, resultType="input_required", **asked)
    else:
        finish(id, params["inputResponses"]["q"])


for line in sys.stdin:
    message = json.loads(line)
    id = message.get("id")
    match message.get("method"):
        case None:
            finish(int(id.removeprefix("for-")), message.get("result"))
        case "server/discover" if not OLD:
            reply(id, supportedVersions=["2026-07-28"], **CAPABILITIES, **UNCACHED)
        case "initialize":
            info = {"name": "old", "version": "1"}
            reply(id, protocolVersion="2025-11-25", serverInfo=info, **CAPABILITIES)
        case "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ROUNDS]
            reply(id, tools=tools, **UNCACHED)
        case "tools/call":
            call(id, message["params"])
        case _ if id is not None:
            send(id=id, error={"code": -32601, "message": "Method not found"})
