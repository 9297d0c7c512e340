import gc
import os
import re
import sys

import pytest

import covey
from covey.testing import SkippingClock
from tests.support.mailroom import Mailroom
from tests.support.servers import Postgres

# The tests start hundreds of processes, and without bytecode each compiles all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(20_000)  # As covey's own commands do.

pytest.register_assert_rewrite("tests.server.support")

MEMORY = "/dev/shm"
_SETTINGS = re.compile(
    r"COVEY_(MODEL|JOURNAL_.*)|TRACE(PARENT|STATE)|(BRAVE|TAVILY|SEARXNG|OTEL)_.*"
    r"|(ANTHROPIC|OPENAI|OPENROUTER|GEMINI|GOOGLE|MINIMAX|AZURE|AWS)_.*"
)


@pytest.fixture(autouse=True)
def _away_from_home(monkeypatch, tmp_path, request):
    """No test sees the developer's keys, or leaves a journal in the checkout."""
    for name in filter(_SETTINGS.fullmatch, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("download"):
        monkeypatch.delenv("COVEY_EMBEDDER", raising=False)
    else:  # With or without the memory extra, the same results and no download.
        monkeypatch.setenv("COVEY_EMBEDDER", "tfidf")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def _without_earlier_projects(monkeypatch, tmp_path):
    """Loading a project adds its folder to `sys.path`, and its modules to `sys.modules`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def journal(request, tmp_path, monkeypatch):
    """A new one, which other processes find as ${TEST_JOURNAL}. See the marker `both_stores`."""
    where = tmp_path / "journal.db"
    if getattr(request, "param", "sqlite") == "postgres":
        where = request.getfixturevalue("postgres").new_journal()
    monkeypatch.setenv("TEST_JOURNAL", str(where))
    return where


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "both_stores" in marks and "sqlite_only" not in marks and "journal" in metafunc.fixturenames:
        stores = ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
        metafunc.parametrize("journal", stores, indirect=True)


@pytest.fixture
def mail():
    return Mailroom()


@pytest.fixture
def clock():
    return SkippingClock()


@pytest.fixture
async def runtime(journal):
    """Makes runtimes that share one journal, as processes of one project do."""
    made = []

    def make(*agents, **settings):
        usual = {"journal": journal, "retry": {"initial_delay": 0}}
        made.append(covey.Runtime(agents, **usual | settings))
        return made[-1]

    yield make
    for each in made:
        await each.aclose()


def pytest_configure(config):
    """The quick tests keep their files in memory, which saves a fifth of their time."""
    if config.option.markexpr.startswith("not slow") and os.access(MEMORY, os.W_OK):
        system = os.statvfs(MEMORY)  # In a container it is often small, and runs no program.
        if system.f_bavail * system.f_frsize > 2**30 and not system.f_flag & os.ST_NOEXEC:
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY)


def pytest_collection_finish():
    """Otherwise each full garbage collection walks every module and every collected test."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Count a skipped test as failed.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
