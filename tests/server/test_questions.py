"""Questions, steering and handoffs, on the page and over A2A and MCP."""

import pytest

import covey
from covey.testing import ScriptedModel
from tests.server.asking import AGENTS
from tests.server.test_a2a import result, rpc, send, state
from tests.server.test_mcp import ANSWER, GET_RUN, connected
from tests.server.test_pages import HOSTILE, crawl, look


@pytest.fixture
async def served(serve):
    return await serve(*AGENTS, covey.ModelAgent("talker", model=ScriptedModel(["Hi."])))


def words(task):
    return task["status"]["message"]["parts"][0]["text"]


async def test_a_conversation_shows_all_that_was_said_in_order(served):
    await served.run("triage", "Order?\nSize?", id="r", session="s")
    await served.post("/runs/r/steer", {"text": "Hurry."})
    await served.run("triage", "Nine.", session="s")
    text = (await look(served, "/conversation", session="s")).text

    said = ["triage handed over to survey", "survey asked Order?", "Hurry.", "not read yet"]
    places = [text.index(each) for each in (*said, "survey asks Size?")]
    assert places == sorted(places)
    assert places[1] < text.index("Nine.") < places[-1]

    done = await served.run("triage", "Large.", session="s")
    await served.get(f"/runs/{done['next_turn']}", wait=100)
    text = (await look(served, "/conversation", session="s")).text
    assert (text.count("survey completed"), "during the turn" in text) == (2, False)


@pytest.mark.slow
async def test_what_users_and_agents_say_stays_text(served):
    await served.run("triage", f"{HOSTILE}\n{HOSTILE}", id="r", session="s", user=HOSTILE)
    await served.post("/runs/r/steer", {"text": HOSTILE})
    await served.post("/runs/r/answer", {"text": HOSTILE}, wait=100)
    await served.run("talker", "Hi.", user=HOSTILE)

    pages = await crawl(served, "")

    assert all("xss" not in [tag for tag, _ in page.elements] for page in pages.values())
    assert f"{HOSTILE} talker" in pages[f"{served.url}/project/spend"].text


@pytest.mark.parametrize("path", ["/runs/r", "/conversation?session=s"])
async def test_only_a_token_that_may_run_is_offered_an_answer(served, path):
    await served.run("survey", "Order?", id="r", session="s")
    for role in ("run", "view", "approve"):
        page = await look(served, path, role)
        assert "survey asks Order?" in page.text
        assert "an approval" not in page.text
        assert ("/api/v1/runs/r/answer" in page.values("data-api")) == (role == "run")


@pytest.mark.parametrize(("field", "key"), [("taskId", "id"), ("contextId", "contextId")])
async def test_a2a_takes_each_answer_once(served, field, key):
    task = await send(served, "survey", "Order?\nSize?")
    assert (state(task), words(task)) == ("INPUT_REQUIRED", "Order?\n- 7\n- Order?")
    listed = await rpc(served, "survey", "ListTasks", status="TASK_STATE_INPUT_REQUIRED")
    assert listed["totalSize"] == 1

    for _ in range(2):
        again = await send(served, "survey", "7", messageId="a", **{field: task[key]})
        assert (again["id"], state(again), words(again)[:5]) == (task["id"], state(task), "Size?")
    for _ in range(2):
        done = await send(served, "survey", "L", messageId="b", **{field: task[key]})
        assert result(done) == "7 and L"
    assert len(await served.runtime.runs()) == 1


async def test_a_repeated_yes_stays_with_what_it_answered(served):
    id = (await send(served, "survey", "Sure?\nPay!\nWrap?"))["id"]
    for message, then in [("a", "survey asks: Pay!"), ("b", "Wrap?")]:
        for _ in range(2):
            assert then in words(await send(served, "survey", "yes", messageId=message, taskId=id))
    assert result(await send(served, "survey", "no", taskId=id)) == "yes and True and no"


async def test_words_go_to_the_question_and_not_to_an_approval(served):
    task = await send(served, "both", "Go.")
    assert ("Sure?" in words(task), "yes or no" in words(task)) == (True, False)
    await send(served, "both", "yes", taskId=task["id"])
    assert len(await served.runtime.approvals()) == 1


async def test_mcp_takes_each_answer_once(served):
    async with connected(served.url) as client:
        asked = await client.call_tool("survey", {"prompt": "Order?\nSize?", "session": "s"})
        run, (wait,) = (asked.structured_content[key] for key in ("run", "waits"))
        text = asked.content[0].text
        assert (asked.is_error, "Order?" in text, wait["id"] in text) == (False, True, True)

        answer = {"run": run, "question": wait["id"], "text": "7"}
        for _ in range(2):
            assert "Size?" in (await client.call_tool(ANSWER, answer)).content[0].text
        assert (await client.call_tool(ANSWER, answer | {"question": "other"})).is_error
        fetched = await client.call_tool(GET_RUN, {"run": run, "wait": 3000})
        assert "Size?" in fetched.content[0].text

        done = await client.call_tool("survey", {"prompt": "L", "session": "s"})
        assert (done.structured_content["run"], done.content[0].text) == (run, "7 and L")


async def test_an_answer_that_names_its_question_answers_no_other(served):
    (first,) = (await served.run("survey", "Order?\nSize?", id="r"))["waits"]
    await served.post("/runs/r/answer", {"text": "7", "question": first["id"]}, wait=100)

    await served.post("/runs/r/answer", {"text": "8", "question": first["id"]}, status=409)
    done = await served.post("/runs/r/answer", {"text": "Large"}, wait=100)
    assert done["result"] == "7 and Large"
