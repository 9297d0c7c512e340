import codecs
import csv
import json
import os
import stat

import pytest

from covey.runtime.batch.results import MAX_RESULT_COLUMNS, check_writable, write_results
from covey.types.errors import ConfigError
from covey.types.outcome import Outcome

USAGE = {"input_tokens": 10, "output_tokens": 5, "cost_usd": 0.25}


def outcome(key, result=None, **changes):
    return Outcome("r1", "completed", result).to_json() | {"key": key, "usage": USAGE} | changes


def table(path, *results):
    write_results(path, path.name, iter(results))
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def test_json_lines_hold_everything(tmp_path):
    results = [outcome("a", {"x": "=é"}), outcome(2, run=None)]
    write_results(path := tmp_path / "new" / "out.jsonl", "out", iter(results))
    assert [json.loads(line) for line in path.read_bytes().splitlines()] == results


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "OUT.CSV"])
def test_a_table(tmp_path, name):
    error = {"kind": "input", "message": "no good"}
    assert table(
        tmp_path / name,
        outcome("a", {"ok": True, "n": -2}),
        outcome("b", {"more": {"x": [1]}, "n": None}),
        outcome("c", "one,\ttwo\nthree"),
        outcome(4, run=None, status="failed", error=error, usage=None),
    ) == [
        [
            *("key", "run", "status", "result.ok", "result.n", "result.more", "result"),
            *("error", "tokens", "cost_usd"),
        ],
        ["a", "r1", "completed", "true", "-2", "", "", "", "15", "0.25"],
        ["b", "r1", "completed", "", "", '{"x":[1]}', "", "", "15", "0.25"],
        ["c", "r1", "completed", "", "", "", "one,\ttwo\nthree", "", "15", "0.25"],
        ["4", "", "failed", "", "", "", "", "no good", "", ""],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-5", "@SUM(A1)", "\tx", "\rx", "  =1", "\n=1"])
def test_formulas_stay_text(tmp_path, text):
    failed = outcome(text, {"=a": text}, error={"kind": "error", "message": text})
    header, row = table(tmp_path / "out.csv", failed)
    assert header[3] == "result.=a"
    assert [row[0], row[3], row[4]] == [f"'{text}"] * 3


def test_keys_past_the_limit_share_a_column(tmp_path):
    result = {f"k{n}": n for n in range(MAX_RESULT_COLUMNS + 1)}
    row = dict(zip(*table(tmp_path / "out.csv", outcome("a", result)), strict=True))
    assert row["result.k0"] == "0"
    assert json.loads(row["result"]) == {f"k{MAX_RESULT_COLUMNS}": MAX_RESULT_COLUMNS}


@pytest.mark.parametrize(
    ("result", "marked"), [("plain\0", False), ("é", True), ({"é": 1}, True), ("\udc80", False)]
)
def test_a_mark_only_where_it_is_needed(tmp_path, result, marked):
    write_results(path := tmp_path / "out.csv", "out", [outcome("a") | {"result": result}])
    assert path.read_bytes().startswith(codecs.BOM_UTF8) is marked


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_failure_leaves_the_old_file(tmp_path, name):
    def results():
        yield outcome("a")
        raise KeyboardInterrupt

    (path := tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_results(path, name, results())
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="POSIX links and permissions")
def test_a_link_and_permissions_are_kept(tmp_path):
    (real := tmp_path / "real.jsonl").touch(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(real)
    write_results(link, "link", [outcome("a")])
    assert link.is_symlink()
    assert json.loads(real.read_text())["key"] == "a"
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_checking_makes_folders_and_nothing_else(tmp_path):
    check_writable(tmp_path / "a" / "out.csv", "out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "a"]
    (old := tmp_path / "old.csv").write_text("old")
    check_writable(old, "old")
    assert old.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("folder", "this is a folder"),
        ("out.xlsx", "cannot write a workbook. Use .csv"),
        ("locked.csv", "this file is read-only"),
        ("locked.csv/out.csv", "cannot write this file"),
    ],
)
def test_what_cannot_be_written_is_refused_early(tmp_path, name, words):
    (tmp_path / "folder").mkdir()
    (tmp_path / "locked.csv").touch(0o444)
    with pytest.raises(ConfigError, match=f"^{name}: {words}"):
        check_writable(tmp_path / name, name)
