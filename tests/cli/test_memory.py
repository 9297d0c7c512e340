import pytest

from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow


def memory(folder, *words, code=0, **options):
    return covey_json(folder, "memory", *words, code=code, **options)


def test_looking_leaves_nothing_behind(tmp_path):
    assert [memory(tmp_path, "list"), memory(tmp_path, "search", "cat")] == [[], []]
    assert memory(tmp_path, "get", "k", code=1) is None
    assert list(tmp_path.iterdir()) == []


def test_a_users_memory_is_changed_and_searched_without_running_the_project(tmp_path):
    write_files(tmp_path, {"agents/trap.py": "open('ran', 'w').close()"})
    ann = ("--user", "ann")
    assert memory(tmp_path, "put", "pet", '{"kind": "cat"}', *ann) == {"key": "pet"}
    memory(tmp_path, "put", "food", "-", *ann, stdin="no meat\n")
    memory(tmp_path, "put", "pet", "null")

    assert memory(tmp_path, "get", "pet") == {"key": "pet", "value": None}
    assert covey_command(tmp_path, "memory", "get", "food", *ann).stdout == "no meat\n"
    assert covey_command(tmp_path, "memory", "list", *ann).stdout == "food\npet\n"
    (match,) = memory(tmp_path, "search", "a cat", *ann)
    assert (match["key"], match["value"], match["score"] > 0) == ("pet", {"kind": "cat"}, True)
    assert "0.40   food" in covey_command(tmp_path, "memory", "search", "meat", *ann).stdout
    assert memory(tmp_path, "delete", "pet", *ann) == {"deleted": 1}
    cleared = covey_command(tmp_path, "memory", "clear", *ann)
    assert cleared.stderr == 'Deleted 1 key for the user "ann".\n'
    assert (memory(tmp_path, "list"), (tmp_path / "ran").exists()) == (["pet"], False)


def test_doctor_names_the_embedder(tmp_path):
    (found,) = [each for each in covey_json(tmp_path, "doctor") if each["subject"] == "memory"]

    assert (found["state"], found["detail"]) == ("ok", "BM25")
