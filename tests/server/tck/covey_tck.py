"""A pytest plugin that lets the A2A TCK call `covey serve`. See docs/protocols.md.

It changes only requests. The TCK sends no token, repeats message ids across tests, and names each
scenario in the message id, which a covey agent does not see.
"""

import os
import uuid

import httpx
import pytest


@pytest.fixture(scope="session", autouse=True)
def _adapt_requests():
    build = httpx.Client.build_request

    def build_request(client, method, url, *, json=None, **options):
        match json:
            case {"params": {"message": dict(message)} as params}:
                json = json | {"params": params | {"message": _adapted(message)}}
        request = build(client, method, url, json=json, **options)
        request.headers["Authorization"] = f"Bearer {os.environ['COVEY_TOKEN']}"
        return request

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx.Client, "build_request", build_request)
        yield


def _adapted(message):
    id, parts = message.get("messageId"), message.get("parts")
    if not (id and parts):
        return message
    if not message.get("taskId"):
        parts = [*parts, {"text": id}]
    elif id.startswith("tck-complete-task"):  # Only an answer ends a waiting task.
        parts = [{"text": "yes"}]
    return message | {"messageId": f"{id}-{uuid.uuid4()}", "parts": parts}
