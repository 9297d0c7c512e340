"""Whole projects, run against the emulator in each of the three wire formats."""

import pytest

import covey
from tests.emulator import Emulator
from tests.support import write_files
from tests.teams.support import FORMATS, KEY, settings


@pytest.fixture
def emulator(monkeypatch):
    """A test that provokes a refusal takes it off the list."""
    with Emulator(key=KEY) as emulator:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", emulator.url)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{emulator.url}/v1")
        for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "LAB_KEY"):
            monkeypatch.setenv(name, KEY)
        yield emulator
    assert emulator.refusals == []


@pytest.fixture(params=FORMATS.values(), ids=FORMATS)
def model(request):
    return request.param


@pytest.fixture
async def load(tmp_path, emulator):
    """Adds files to the project, and loads it as a new process would."""
    loaded = []

    def load(model, files=None, *, context=None, **overrides):
        write_files(
            tmp_path, {"covey.yaml": settings(model, emulator.url, context), **(files or {})}
        )
        loaded.append(covey.Runtime.load(tmp_path, **overrides))
        return loaded[-1]

    yield load
    for runtime in loaded:
        await runtime.aclose()
