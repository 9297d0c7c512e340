"""The support example as its customers and staff meet it: a real server, killed along the way."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx2
import openai
import pytest

from tests.emulator import Emulator, Say
from tests.support import covey_command

pytestmark = pytest.mark.slow

STAFF_TOKEN = "the-token-of-the-staff"
# The service, but it is killed between paying and telling covey so.
DYING = """
import os
import signal

from app import create_app
from shop import Shop

def pay_and_die(*arguments, pay=Shop.refund, **options):
    pay(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

Shop.refund = pay_and_die
"""


@pytest.fixture
def project(tmp_path):
    assert covey_command(tmp_path, "init", "support").returncode == 0
    return tmp_path


@pytest.fixture
def emulator(monkeypatch):
    with Emulator() as emulator:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{emulator.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "key-for-the-emulator")
        yield emulator
    assert emulator.refusals == []


class Service:
    """The example's app, in one process after another."""

    def __init__(self, project):
        self.project = project

    @contextmanager
    def running(self, module="app"):
        """The process is killed without warning at the end."""
        app, log = f"{module}:create_app", self.project / "server.log"
        command = [sys.executable, "-m", "uvicorn", app, "--factory", "--port", "0"]
        with (
            log.open("w") as output,
            subprocess.Popen(command, cwd=self.project, stdout=output, stderr=output) as process,
        ):
            try:
                while not (found := re.search(r"running on (\S+) ", log.read_text())):
                    assert process.poll() is None
                    time.sleep(0.02)
                self.url = f"{found[1]}/support"
                yield process
            finally:
                process.kill()
                print(log.read_text())

    def request(self, token, path, body=None):
        headers = {"Authorization": f"Bearer {token}"}
        with httpx2.Client(headers=headers, timeout=60, trust_env=False) as client:
            return client.request("GET" if body is None else "POST", self.url + path, json=body)

    def get(self, token, path):
        return self.request(token, f"/api/v1{path}").raise_for_status().json()

    def refunds(self):
        with closing(sqlite3.connect(self.project / "shop.db")) as db:
            return db.execute("SELECT order_id, cents FROM refunds").fetchall()


@dataclass
class Reply:
    run: str
    text: str
    error: str = ""


class Customer:
    """Every customer calls its thread "c1", numbers its messages alike, and talks to triage."""

    def __init__(self, service, user):
        login = [sys.executable, "login.py", user]
        self.token = subprocess.check_output(login, cwd=service.project, text=True).strip()
        self.service, self.said = service, []

    def say(self, text):
        self.said.append((f"m{len(self.said)}", text))
        return self.retry()

    def stream(self, path, body):
        response = self.service.request(self.token, path, body).raise_for_status()
        data = re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)
        return response.headers["Covey-Run"], [json.loads(each) for each in data]


def joined(events, type, field):
    return "".join(each[field] for each in events if each["type"] == type)


class OpenAIChat(Customer):
    def retry(self):
        id, text = self.said[-1]
        with openai.OpenAI(
            base_url=f"{self.service.url}/v1",
            api_key=self.token,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client:
            stream = client.chat.completions.create(
                model="triage",
                messages=[{"role": "user", "content": text}],
                stream=True,
                extra_headers={"Covey-Session": "c1", "Idempotency-Key": id},
            )
            reply = Reply(stream.response.headers["Covey-Run"], "")
            try:
                for chunk in stream:
                    reply.text += "".join(each.delta.content or "" for each in chunk.choices)
            except openai.APIError as error:
                reply.error = str(error.body)
            return reply


class AgUi(Customer):
    def retry(self):
        messages = [{"id": id, "role": "user", "content": text} for id, text in self.said]
        body = {"threadId": "c1", "runId": "r", "messages": messages}
        run, events = self.stream("/ag-ui/triage", body)
        text = joined(events, "TEXT_MESSAGE_CONTENT", "delta")
        return Reply(run, text, joined(events, "RUN_ERROR", "message"))


class AiSdk(Customer):
    def retry(self):
        messages = [
            {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}
            for id, text in self.said
        ]
        run, events = self.stream("/ai-sdk/triage", {"id": "c1", "messages": messages})
        text = joined(events, "text-delta", "delta")
        return Reply(run, text, joined(events, "error", "errorText"))


def calling(tool, **arguments):
    return Say(calls=[(tool, arguments)])


def agent_of(request):
    marks = {"triage": "first to answer", "billing": "about payments", "tech": "one step at a time"}
    (name,) = [name for name, mark in marks.items() if mark in request.system]
    return name


def heard(request):
    return "\n".join(each.text for each in request.messages)


def test_its_own_tests_pass_in_a_fresh_copy(project):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-W", "error"]
    done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("protocol", [OpenAIChat, AgUi, AiSdk])
def test_a_conversation_outlives_two_kills(project, emulator, monkeypatch, protocol):
    monkeypatch.setenv("JWT_SECRET", "a-secret-of-thirty-two-bytes-or-more")
    monkeypatch.setenv("STAFF_TOKEN", STAFF_TOKEN)
    (project / "dying.py").write_text(DYING)
    service, requests = Service(project), emulator.requests
    first, second = protocol(service, "u1"), protocol(service, "u2")

    # Triage hands over, and billing asks. The server is killed while the question is open.
    with service.running():
        emulator.script(
            calling("handoff", agent="billing", reason="Wants a refund."),
            calling("orders"),
            calling("ask_user", question="Which order?", options=["kettle", "mug"]),
        )
        asked = first.say("I want my money back.")
        assert "Which order?" in asked.text
        assert service.get(STAFF_TOKEN, "/approvals")["approvals"] == []

    with service.running("dying") as process:
        # Another customer's message in a thread of the same name does not answer the question.
        emulator.script(
            calling("handoff", agent="tech", reason="A fault."), calling("orders"), "Try a bulb."
        )
        other = second.say("My lamp is dark.")
        assert (other.text, other.error) == ("Try a bulb.", "")
        assert "desk lamp" in requests[-1].messages[-1].text
        assert not re.search("kettle|money", heard(requests[-1]))

        emulator.script(calling("refund", order=7, cents=4900))
        waiting = first.say("The kettle.")
        assert (waiting.run, waiting.error) == (asked.run, "")
        assert "The kettle." in requests[-1].messages[-1].text
        (approval,) = service.get(STAFF_TOKEN, "/approvals")["approvals"]
        assert approval["data"] == {"order": 7, "cents": 4900}

        approve = f"/api/v1/approvals/{approval['id']}/approve?wait=60"
        for customer in (first, second):
            assert service.request(customer.token, approve, {}).status_code == 403
        assert service.refunds() == []

        with pytest.raises(httpx2.TransportError):
            service.request(STAFF_TOKEN, approve, {})
        assert process.wait() == -signal.SIGKILL
        assert service.refunds() == [(7, 4900)]

    emulator.script("It is on its way.")
    with service.running():
        # The run goes on by itself, and the same request again gives its answer.
        while (status := service.get(first.token, f"/runs/{asked.run}")["status"]) != "completed":
            assert status in ("interrupted", "running")
            time.sleep(0.05)
        assert requests[-1].messages[-1].text == "Paid as refund 1."
        assert first.retry() == Reply(asked.run, "It is on its way.")
        assert service.get(STAFF_TOKEN, "/approvals")["approvals"] == []

        assert [each["run"] for each in service.get(second.token, "/runs")["runs"]] == [other.run]
        turns = json.dumps(service.get(second.token, "/conversation?session=c1"))
        assert "lamp" in turns
        assert not re.search("kettle|money|its way", turns)
        for path in (f"/api/v1/runs/{asked.run}", f"/api/v1/runs/{asked.run}/events"):
            assert service.request(second.token, path).status_code == 404

        # Billing still has the conversation. This reply costs more than a day's cap.
        emulator.script(Say("In three days.", usage=(100, 1_000_000)))
        assert first.say("When will I have it?").text == "In three days."
        assert "Paid as refund 1." in heard(requests[-1])
        assert "lamp" not in heard(requests[-1])

        stopped = first.say("Are you sure?")
        assert stopped.text == ""
        assert "A usage limit has been reached." in stopped.error
        emulator.script("Good.")
        assert second.say("That worked.").text == "Good."

    assert service.refunds() == [(7, 4900)]
    # No call was made twice, none for the capped turn, and triage had only the first of each.
    assert [agent_of(each) for each in requests] == [
        *("triage", "billing", "billing"),
        *("triage", "tech", "tech"),
        *("billing", "billing", "billing"),
        "tech",
    ]
