import json
import signal
import subprocess
import threading

import pytest

from covey.project.examples import copy_example
from tests.emulator import Say
from tests.support import COVEY, ROOT, covey_json

pytestmark = pytest.mark.framework

PRIORITY = {"urgent": True, "reason": "The quarter closes."}
# By words of each agent's instructions.
ANSWERS = {
    "extract facts": "CSV totals moved.",
    "Support engineer": "A column was added.",
    "rate support tickets": json.dumps(PRIORITY),
    "draft replies": "Dear Harbour Books",
}
TOKENS = dict(zip(ANSWERS, (1, 10, 100, 1000), strict=True))


def speaker(seen):
    (words,) = (each for each in ANSWERS if each in seen.system)
    return words


def test_it_resumes_after_a_kill_without_rerunning_those_that_finished(emulator, tmp_path):
    copy_example("mixed-team", folder := tmp_path / "team")
    killed = threading.Event()

    def respond(seen):
        if speaker(seen) == "rate support tickets" and not killed.is_set():
            killed.set()
            first.kill()
            first.wait()
        return Say(ANSWERS[speaker(seen)], usage=(TOKENS[speaker(seen)], 10))

    emulator.respond = respond
    command = [*COVEY, "-C", folder, "run", "ticket", "--input", "ticket.json", "--id", "first"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as first:
        assert first.wait() == -signal.SIGKILL

    outcome = covey_json(folder, "resume", "first")

    assert outcome["result"] == "Dear Harbour Books"
    facts, diagnosis, priority, reply = ANSWERS
    assert list(map(speaker, emulator.requests)) == [facts, diagnosis, priority, priority, reply]
    to_the_crew, to_the_last = (emulator.requests[n].messages[-1].text for n in (1, -1))
    assert "that Harbour Books reports:\nCSV totals moved." in to_the_crew
    for earlier in ("CSV totals moved.", "A column was added.", '"urgent":true'):
        assert earlier in to_the_last
    assert (outcome["usage"]["input_tokens"], emulator.refusals) == (1111, [])

    tested = covey_json(folder, "crashtest", "first")
    assert (tested["findings"], tested["notes"], len(emulator.requests)) == ([], [], 5)


def test_its_requirements_are_those_that_are_tested():
    told = (ROOT / "examples/mixed-team/requirements.txt").read_text().splitlines()
    tested = (ROOT / "tests/adapters/envs/mixed/requirements.in").read_text().splitlines()

    assert set(told) <= set(tested)
