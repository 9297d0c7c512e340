import re
import subprocess
import sys

import pytest

import covey
from tests.emulator import Emulator
from tests.support import ROOT, covey_command


@pytest.fixture
def emulator(monkeypatch):
    with Emulator() as emulator:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", emulator.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key-for-the-emulator")
        yield emulator


@pytest.mark.usefixtures("no_real_models")
async def test_no_real_models_stops_a_request_before_it_is_sent(runtime, emulator):
    outcome = await runtime().run(covey.ModelAgent("clerk"), "Hello.")
    assert "scripted model" in outcome.error.message
    assert emulator.requests == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_real_models")
def test_no_real_models_holds_in_child_processes(tmp_path, emulator):
    assert "scripted model" in covey_command(tmp_path, "-p", "Hello.").stderr
    assert emulator.requests == []


@pytest.mark.slow
def test_the_examples_in_the_manual_pass(tmp_path):
    page = (ROOT / "docs/testing.md").read_text(encoding="utf-8")
    code = "\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "test_manual.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "--asyncio-mode=auto"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
