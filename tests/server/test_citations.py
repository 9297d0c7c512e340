"""An answer's citations in the API, on the page and in each protocol."""

import json
import re
import time
from urllib.parse import unquote

import jwt
import openai
import pytest

import covey
from tests.server.chat import look as look_up
from tests.server.support import SETTINGS, http_client
from tests.server.test_a2a import send
from tests.server.test_mcp import connected
from tests.server.test_pages import HOSTILE, look
from tests.support.handbook import FILES, PARENTS, handbook_in, librarian

SECRET = "0123456789abcdef" * 4
TITLE = "handbook/leave.md, Leave > Parents, line 5"
PROTOCOLS = ("ai-sdk", "ag-ui", "openai", "openai streamed")


@covey.agent
async def quoter(task, ctx):
    """Returns its input, with `ID` replaced by the id of the best passage."""
    best, *_ = await ctx.knowledge("handbook").search(task.prompt)
    return json.loads(json.dumps(task.input).replace("ID", best.id))


@covey.agent
async def relay(task, ctx):
    answer = await ctx.call("librarian", task.prompt, for_user=True)
    await ctx.call_tool(look_up, {"order": 7})
    return answer.result


@pytest.fixture
def library(serve, tmp_path):
    async def start(files=FILES):
        users = {"secret_env": "JWT", "audience": "library", "agents": ["librarian"]}
        return await serve(
            *(librarian(), quoter, relay),
            server={"jwt": users},
            env=SETTINGS["env"] | {"JWT": SECRET},
            **handbook_in(tmp_path / "project", files),
        )

    return start


def token_of(user, /, **claims):
    claims |= {"sub": user, "aud": "library", "exp": time.time() + 600}
    return {"Authorization": f"Bearer {jwt.encode(claims, SECRET, 'HS256')}"}


def id_in(text):
    return re.search(r"\[(doc-.*?)\]", text)[1]


async def chat(served, protocol, text, headers=None, agent="librarian", **more):
    """The events of the reply, or its one body."""
    message = {"id": "m", "role": "user", "content": text}
    path, body = f"/{protocol}/{agent}", {"id": protocol, "threadId": protocol, "runId": "r"}
    if protocol == "ai-sdk":
        message["parts"] = [{"type": "text", "text": text}]
    elif protocol != "ag-ui":
        path, body = "/v1/chat/completions", {"model": agent, "stream": protocol != "openai"}
    body |= {"messages": [message]} | more
    response = (await served.client.post(path, json=body, headers=headers)).raise_for_status()
    data = re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)
    return [json.loads(each) for each in data or [response.text]]


def citations_in(events):
    found = []
    for each in events:
        if each.get("type") == "source-document":
            found.append(each["providerMetadata"]["covey"])
        found += each.get("covey", each.get("metadata", {})).get("citations", [])
    return found


async def test_a_run_and_its_turn_list_the_cited_passages(library):
    served = await library()
    run = await served.run("librarian", "parents", session="s")
    (cited,) = run["citations"]
    assert cited.items() >= (PARENTS | {"id": id_in(run["result"])}).items()
    (turn,) = (await served.get("/conversation", session="s"))["turns"]
    assert turn["citations"] == [cited]
    assert (await served.run("librarian", "sabbaticals"))["citations"] == []


async def test_an_end_user_gets_the_citations_of_their_own_answers(library):
    served, bob = await library(), token_of("bob")
    body = {"agent": "librarian", "prompt": "parents", "session": "s"}
    run = await served.post("/runs", body, headers=bob, wait=100)
    (turn,) = (await served.get("/conversation", headers=bob, session="s"))["turns"]
    *_, ended = [each async for each in served.events(run["run"], headers=bob)]
    for each in (run, turn, ended["outcome"]):
        assert each["citations"] == [PARENTS | {"id": id_in(run["result"])}]
    await served.get(f"/runs/{run['run']}", headers=token_of("eve"), status=404)


async def test_an_end_user_cannot_choose_a_user_or_labels_to_get_past_access(library):
    served, body = await library(), {"agent": "librarian", "prompt": "director"}
    bob = token_of("bob", labels={"team": "hr"}, team="hr", user="ann")
    for claim in ({"user": "ann"}, {"labels": {"team": "hr"}}):
        assert (await served.run(**body, **claim))["citations"], "a named token may"
        await served.post("/runs", body | claim, headers=bob, status=403)
    run = await served.post("/runs", body, headers=bob, wait=100)
    assert (run["result"], "citations" in run) == ("I cannot say.", False)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_no_field_of_a_chat_request_gets_an_end_user_past_access(library, protocol):
    served, claims = await library(), {"user": "ann", "labels": {"team": "hr"}}
    more = claims | {"metadata": {"team": "hr", "user": "ann"}, "forwardedProps": claims}
    (cited,) = citations_in(await chat(served, protocol, "director", token_of("ann")))
    assert cited["text"] == "The director earns ninety thousand."
    events = await chat(served, protocol, "director", token_of("bob", **claims), **more)
    assert "cannot" in str(events)
    assert not re.search("ninety|salaries", str(events))


async def test_a_passages_text_is_withheld_if_a_hook_can_change_the_answer(library):
    served, bob = await library(), token_of("bob")
    served.runtime.use(covey.after(action="agent")(lambda call, result: result))
    body = {"agent": "librarian", "prompt": "parents"}
    run = await served.post("/runs", body, headers=bob, wait=100)
    withheld = [PARENTS | {"id": id_in(run["result"]), "text": None}]
    assert run["citations"] == withheld
    for protocol in PROTOCOLS:
        assert citations_in(await chat(served, protocol, "parents")) == withheld
    assert (await served.get(f"/runs/{run['run']}"))["citations"][0]["text"] == PARENTS["text"]


async def test_the_ai_sdk_gets_a_source_part(library):
    events = await chat(await library(), "ai-sdk", "parents")
    id = id_in("".join(each.get("delta", "") for each in events))
    assert [each for each in events if each["type"].startswith("source")] == [
        {
            "type": "source-document",
            "sourceId": id,
            "mediaType": "text/plain",
            "title": TITLE,
            "filename": "handbook/leave.md",
            "providerMetadata": {"covey": PARENTS | {"id": id}},
        }
    ]


async def test_ag_ui_gets_them_as_metadata_of_the_answers_message(library):
    served = await library()
    *_, content, end, _ = await chat(served, "ag-ui", "parents")
    assert (end["type"], end["messageId"]) == ("TEXT_MESSAGE_END", content["messageId"])
    assert end["metadata"] == {"citations": [PARENTS | {"id": id_in(content["delta"])}]}

    # A tool call has ended the answer's message, so they get one of their own.
    *_, start, last, _ = await chat(served, "ag-ui", "parents", agent="relay", threadId="other")
    assert (start["type"], start["messageId"]) == ("TEXT_MESSAGE_START", last["messageId"])
    assert last["metadata"] == end["metadata"]


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_the_openai_package_gets_annotations(library, is_streamed):
    served = await library({"handbook/leave #1.md": FILES["handbook/leave.md"]})
    request = {"model": "librarian", "messages": [{"role": "user", "content": "parents"}]}
    async with openai.AsyncOpenAI(
        base_url=f"{served.url}/v1",
        api_key=served.token,
        http_client=http_client(),
    ) as client:
        if is_streamed:
            async with client.chat.completions.stream(**request) as stream:
                completion = await stream.get_final_completion()
        else:
            completion = await client.chat.completions.create(**request)
    message = completion.choices[0].message
    (cited,) = [each.url_citation for each in message.annotations]
    assert message.content[cited.start_index : cited.end_index] == id_in(message.content)
    assert cited.url == "handbook/leave%20%231.md"
    assert cited.title == "handbook/leave #1.md, Leave > Parents, line 5"


async def test_mcp_and_a2a_have_them_beside_the_result(library):
    served = await library()
    async with connected(served.url) as client:
        result = await client.call_tool("librarian", {"prompt": "parents"})
    (cited,) = result.structured_content["citations"]
    assert cited.items() >= PARENTS.items()
    (artifact,) = (await send(served, "librarian", "parents"))["artifacts"]
    assert artifact["parts"] == [{"text": f"See [{cited['id']}]."}]
    assert artifact["metadata"] == {"citations": [cited]}


@pytest.mark.parametrize(
    ("answer", "links"),
    [
        ("See [ID], **and** [ID], but not [doc-0123456789-0].", 2),
        ({"sources": ["ID"]}, 1),
        ("[ID](https://example.com/ID) and [ID]", 1),
    ],
)
async def test_the_page_links_each_cited_id_to_its_passage(library, answer, links):
    served = await library()
    for id in ("first", "second"):
        (cited,) = (await served.run("quoter", "parents", input=answer, id=id, session="s"))[
            "citations"
        ]
    for path, runs in (
        ("/runs/first", ["first"]),
        ("/conversation?session=s", ["first", "second"]),
    ):
        page, anchors = await look(served, path), [f"{run}-{cited['id']}" for run in runs]
        linked = [unquote(each[1:]) for each in page.values("href", "a") if "-doc-" in each]
        assert (linked, page.values("id", "li")) == (sorted(anchors * links), anchors)
        assert f"{PARENTS['source']} {PARENTS['location']}" in page.text
        assert PARENTS["text"] in page.text


async def test_the_page_shows_a_passage_as_text(library):
    text = f"parents {HOSTILE} [link](https://example.com) \u202e"
    served = await library({"handbook/<xss>.md": f"# `<xss>`\n\n{text}"})
    await served.run("librarian", "parents", id="r", session="s")
    for path in ("/runs/r", "/conversation?session=s"):
        page = await look(served, path)
        assert "xss" not in dict(page.elements)
        assert "https://example.com" not in page.values("href")
        assert "handbook/<xss>.md" in page.text
        assert text.replace("\u202e", "U+202E") in page.text
