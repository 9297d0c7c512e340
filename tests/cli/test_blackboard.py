import pytest

from tests.support import covey_command, covey_json, write_files


def board(folder, *words, code=0, **options):
    return covey_json(folder, "blackboard", *words, code=code, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["-"], [1, "é"]),
        (['{"a": [1]}'], {"a": [1]}),
        (["two words"], "two words"),
        (["007"], "007"),
        (["7", "--text"], "7"),
    ],
)
def test_a_value_is_json_or_else_text(tmp_path, words, value):
    assert board(tmp_path, "write", "b", "k", *words, stdin='[1, "é"]\n')["version"] == 1

    assert board(tmp_path, "get", "b", "k")["value"] == value


@pytest.mark.slow
def test_a_board_is_listed_changed_and_paused(tmp_path):
    assert (board(tmp_path, "list"), list(tmp_path.iterdir())) == ([], [])
    board(tmp_path, "write", "b", "k", "text", "--ttl", "600")

    assert board(tmp_path, "list") == [{"board": "b", "keys": 1}]
    assert covey_command(tmp_path, "blackboard", "get", "b", "k").stdout == "text\n"
    assert "k    1" in covey_command(tmp_path, "blackboard", "list", "b").stdout
    stale = board(tmp_path, "delete", "b", "k", "--if-version", "2", code=1)
    assert stale["error"]["kind"] == "conflict"
    assert board(tmp_path, "pause", "b") == {"paused": True, "throttle": 0}
    assert "blackboard resume b" in board(tmp_path, "clear", "b", code=1)["error"]["message"]
    assert board(tmp_path, "throttle", "b", "0.01") == {"paused": True, "throttle": 0.01}
    board(tmp_path, "resume", "b")
    assert board(tmp_path, "clear", "b") == {"deleted": 1}
    assert board(tmp_path, "get", "b", "k", code=1) is None


@pytest.mark.slow
def test_broken_json_is_not_stored_as_text(tmp_path):
    assert "--text" in board(tmp_path, "write", "b", "k", "{a: 1}", code=2)["error"]["message"]


@pytest.mark.slow
def test_check_finds_misspelt_names_in_access_and_routes(tmp_path):
    settings = "blackboards:\n  run:\n    access:\n      seeer: {}\nroutes: {a*: nothing}"
    write_files(tmp_path, {"covey.yaml": settings, "agents/seer.md": "See."})

    problems = covey_json(tmp_path, "check", code=2)["problems"]

    said = {(each["line"], each["severity"]): each["message"] for each in problems}
    assert said[4, "warning"] == 'unknown agent "seeer". Did you mean "seer"?'
    assert said[5, "error"].startswith('unknown adapter "nothing"')
