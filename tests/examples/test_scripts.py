import json
import subprocess
import sys

import pytest

from tests.emulator import Say
from tests.teams.support import results

pytestmark = pytest.mark.slow

SCRIPTS = ["configure.py", "middleware.py", "logs.py", "mcp_client.py"]


@pytest.fixture
def python(example):
    folder = example("scripts")

    def python(name, code=0):
        done = subprocess.run([sys.executable, name], cwd=folder, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        assert not (folder / ".covey").exists()
        return done

    return python


def test_configuration_in_code_gives_a_typed_answer(python, emulator):
    answer = {"item": "kettle", "in_stock": 3, "enough": False}
    emulator.script(Say(calls=[("stock", {"item": "kettle"})]), json.dumps(answer))

    done = python("configure.py")

    assert done.stdout == "Availability(item='kettle', in_stock=3, enough=False)\n"
    assert emulator.requests[-1].messages[-1].text == "3"


def test_middleware_times_the_calls_and_the_hook_stops_the_large_refund(python, emulator):
    refunds = [("refund", {"order": 7, "dollars": 20}), ("refund", {"order": 8, "dollars": 900})]
    emulator.script(Say(calls=refunds), "One was paid.")

    lines = python("middleware.py").stdout.splitlines()

    assert [line for line in lines if line.startswith("paid")] == ["paid $20 for order 7"]
    assert {line.split()[0] for line in lines if line.endswith(" s")} == {"agent", "model", "tool"}
    assert "go through finance" in results(emulator.requests[-1])[1].text
    assert lines[-1] == "One was paid."


def test_events_are_logged_apart_from_the_answer(python, emulator):
    dates = [{"start": start, "end": "2031-03-14"} for start in ("soon", "2031-02-03")]
    calls = [("days_between", each) for each in dates]
    emulator.script(Say(calls=calls, usage=(100, 10)), "39 days.")

    done = python("logs.py")

    assert (done.stdout, emulator.requests[-1].messages[-1].text) == ("39 days.\n", "39")
    for said in ("started tool days_between", "100 tokens in, 10 out", "WARNING", "cost $0.0"):
        assert said in done.stderr


def test_the_mcp_server_does_the_sum(python, emulator):
    convert = ("units__convert", {"length": 26.2, "unit": "mi", "to": "km"})
    emulator.script(Say(calls=[convert]), "About 42 km.")

    assert python("mcp_client.py").stdout == "About 42 km.\n"
    assert emulator.requests[-1].messages[-1].text == "42.164813"


@pytest.mark.parametrize("name", SCRIPTS)
def test_without_a_model_each_says_what_to_set(python, name):
    said = python(name, code=1).stderr

    assert said.startswith("no model is set")
    assert said.endswith("export a key or COVEY_MODEL.\n")
