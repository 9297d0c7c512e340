import pytest

from covey.cli.history import MAX_ENTRIES, history_for
from covey.runtime.runtime import config_of


@pytest.fixture
def history(runtime, tmp_path):
    def make(user=None, **settings):
        return history_for(config_of(runtime(folder=tmp_path, **settings)), user)

    return make


def test_the_file_is_private_and_loses_a_secret_that_becomes_known(history, tmp_path):
    first, file = history(secrets=["first-secret"]), tmp_path / ".covey/chat-history"
    for line in ("one\ntwo", "use first-secret", "use later-secret", "three"):
        first.append_string(line)
    assert "first-secret" not in file.read_text()

    assert history(secrets=["later-secret"]).load_history_strings() == ["three", "one\ntwo"]
    assert "secret" not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "given",
    [{"env": {"COVEY_JOURNAL_KEY": "k" * 32}}, {"journal": ":memory:"}, {"user": "u1"}],
)
def test_nothing_is_stored_that_the_journal_would_not_keep_in_the_clear(history, tmp_path, given):
    (kept := history(**given)).append_string("Hello.")
    assert kept.get_strings() == ["Hello."]
    assert not (tmp_path / ".covey/chat-history").exists()


def test_old_lines_are_dropped(history, tmp_path):
    history().append_string("oldest")
    with (file := tmp_path / ".covey/chat-history").open("a") as opened:
        opened.write("\n#\n+line\n" * 2 * MAX_ENTRIES)
    assert history().load_history_strings() == ["line"] * MAX_ENTRIES
    assert "oldest" not in file.read_text()


def test_a_file_that_cannot_be_used_is_one_warning(history, tmp_path, caplog):
    (tmp_path / ".covey/chat-history").mkdir(parents=True)
    (kept := history()).append_string("one")
    kept.append_string("two")
    assert (kept.get_strings(), len(caplog.records)) == (["one", "two"], 1)
