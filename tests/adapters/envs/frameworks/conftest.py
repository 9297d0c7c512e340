import atexit
import os
import shutil
import tempfile

import pytest

_cache = tempfile.mkdtemp()
atexit.register(shutil.rmtree, _cache, ignore_errors=True)

# Several of these are read on import.
os.environ.update(
    AGENT_FRAMEWORK_USER_AGENT_DISABLED="true",
    AGNO_TELEMETRY="false",
    AUTOGEN_DISABLE_RUNTIME_TRACING="true",
    DSPY_CACHEDIR=_cache,
    ENABLE_INSTRUMENTATION="false",
    HAYSTACK_TELEMETRY_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LITELLM_LOCAL_MODEL_COST_MAP="true",  # DSPy would fetch a table of models.
)
pytest.register_assert_rewrite("tests.adapters.envs.frameworks.common")


@pytest.fixture(autouse=True)
def _openai_is_the_emulator(_away_from_home, emulator, monkeypatch):
    emulator.keep_alive = False  # Nobody closes the frameworks' clients.
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, f"{emulator.url}/v1")
