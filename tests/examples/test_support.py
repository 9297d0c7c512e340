import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import httpx2
import pytest

from tests.emulator import Emulator, Say
from tests.support import covey_command

pytestmark = pytest.mark.slow

RESOLUTION = {"reply": "It is on its way.", "needs_follow_up": False}
CUSTOMER, STAFF = {"X-User": "u1"}, {"X-User": "s1"}
# The service, but it dies between paying and telling covey so.
DYING = """
import os
from app import create_app
from shop import Shop

def pay_and_die(*arguments, pay=Shop.refund, **options):
    pay(*arguments, **options)
    os._exit(9)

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
        emulator.script(
            Say(calls=[("refund", {"order": 7, "cents": 4900})]), json.dumps(RESOLUTION)
        )
        yield emulator
    assert emulator.refusals == []


@contextmanager
def service(project, module="app"):
    """A client of the service, whose process is killed without warning at the end."""
    command = [sys.executable, "-m", "uvicorn", f"{module}:create_app", "--factory", "--port", "0"]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"running on (\S+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            with httpx2.Client(base_url=found[1], timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def ask_for_refund(client):
    turn = client.post("/conversations/c1", json={"text": "Refund order 7."}, headers=CUSTOMER)
    assert turn.json()["status"] == "waiting"


def approve(client):
    (approval,) = client.get("/approvals", headers=STAFF).json()
    return client.post(f"/approvals/{approval['id']}", json={"approve": True}, headers=STAFF)


def refunds(project):
    with closing(sqlite3.connect(project / "shop.db")) as db:
        return db.execute("SELECT order_id, cents FROM refunds").fetchall()


def test_its_own_tests_pass_in_a_fresh_copy(project):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-W", "error"]
    done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_waiting_refund_outlives_the_process_and_is_paid_once(project, emulator):
    with service(project) as client:
        ask_for_refund(client)
    assert refunds(project) == []

    with service(project) as client:
        assert approve(client).json()["resolution"] == RESOLUTION
        assert client.get("/approvals", headers=STAFF).json() == []
    assert refunds(project) == [(7, 4900)]
    assert len(emulator.requests) == 2


def test_a_crash_just_after_paying_is_recovered_at_start_up_without_paying_again(project, emulator):
    (project / "dying.py").write_text(DYING)
    with service(project, "dying") as client:
        ask_for_refund(client)
        with pytest.raises(httpx2.TransportError):
            approve(client)
    assert refunds(project) == [(7, 4900)]

    with service(project) as client:
        while True:
            (turn,) = client.get("/conversations/c1", headers=CUSTOMER).json()
            if turn["status"] not in ("interrupted", "running"):
                break
            time.sleep(0.02)
    assert turn["resolution"] == RESOLUTION
    assert refunds(project) == [(7, 4900)]
    assert emulator.requests[-1].messages[-1].text == "Paid as refund 1."
