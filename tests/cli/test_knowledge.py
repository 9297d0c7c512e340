import json
import signal

import pytest
import yaml

from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files
from tests.support.handbook import FILES, KNOWLEDGE, PARENTS

pytestmark = pytest.mark.slow

HELPER = "---\ntools: refund\nknowledge: [handbook]\n---\nAnswer from the handbook."
# Stops in the middle of the second batch of files, for as long as the file `stall` exists.
STALLING = """
    import os, sys, threading
    from covey import documents

    def passages(name, *rest, read=documents.passages):
        if name.endswith("150.txt") and os.path.exists("stall"):
            print("ready", file=sys.stderr, flush=True)
            threading.Event().wait()
        return read(name, *rest)

    documents.passages = passages
"""


def configure(project, **settings):
    file = project / "covey.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | settings))


@pytest.fixture
def office(project):
    configure(project, knowledge=KNOWLEDGE)
    return write_files(project, FILES)


def sources(office, *words):
    return [
        each["source"] for each in covey_json(office, "knowledge", "search", "handbook", *words)
    ]


def test_sync_names_an_unreadable_file_and_indexes_only_what_has_changed(office):
    write_files(office, {"handbook/old.txt": b"caf\xe9"})
    done = covey_command(office, "knowledge", "sync")
    assert (done.returncode, done.stdout) == (
        0,
        "handbook: 2 files, 2 passages (2 files indexed now, 0 old versions removed)\n",
    )
    assert done.stderr.startswith("warning: handbook/old.txt: line 1 is ")

    write_files(office, {"handbook/leave.md": "Nothing."})
    (report,) = covey_json(office, "knowledge", "sync", "handbook")
    assert [*report.pop("unreadable")] == ["handbook/old.txt"]
    assert report == {"name": "handbook", "files": 2, "passages": 2, "indexed": 1, "removed": 1}


def test_search_lists_the_best_passages(office):
    write_files(office, {"handbook/receipts.txt": "Receipts are refunded within two weeks."})
    best, second = covey_json(office, "knowledge", "search", "handbook", "weeks for a parent")
    assert best.items() >= PARENTS.items()
    assert 0 < second["score"] < best["score"] <= 1
    done = covey_command(
        office, "knowledge", "search", "handbook", "weeks for a parent", "--limit=1"
    )
    assert done.stdout.splitlines() == [
        f"{best['score']:.2f}  handbook/leave.md, Leave > Parents, line 5",
        "      New parents get sixteen weeks off.",
    ]
    done = covey_command(office, "knowledge", "search", "handbook", "sabbatical")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "Nothing in handbook matches.\n")


def test_a_restricted_document_needs_its_user_or_label(office):
    assert sources(office, "director", "--user", "bob", "--label", "team=sales") == []
    for words in (["--user", "ann"], ["--label", "team=hr"]):
        assert sources(office, "director", *words) == ["handbook/hr/salaries.md"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sync", "handbok"], 'unknown collection "handbok". Did you mean "handbook"?'),
        (["search", "handbok", "x"], 'unknown collection "handbok". Did you mean "handbook"?'),
        (["search", "handbook", "x", "--label", "hr"], "--label hr: write KEY=VALUE"),
        (["search", "handbook", "x", "--limit", "1001"], "should be from 1 to 1,000"),
    ],
)
def test_a_mistake_exits_2(office, words, message):
    assert message in covey_json(office, "knowledge", *words, code=2)["error"]["message"]


def test_a_file_that_claude_settings_deny_is_dropped_from_the_index(office):
    assert sources(office, "parents") == ["handbook/leave.md"]
    denial = {"permissions": {"deny": ["Read(./handbook/leave.md)"]}}
    write_files(office, {".claude/settings.json": json.dumps(denial)})
    (report,) = covey_json(office, "knowledge", "sync")
    assert (report["files"], report["removed"], sources(office, "parents")) == (1, 1, [])


def test_only_a_sync_of_all_drops_an_undeclared_collection(office):
    covey_json(office, "knowledge", "sync")
    configure(office, knowledge={"manual": KNOWLEDGE["handbook"]})
    assert covey_command(office, "knowledge", "sync", "manual").stderr == ""
    assert covey_command(office, "knowledge", "sync").stderr == (
        "handbook is no longer in covey.yaml, so its passages are removed.\n"
    )
    configure(office, knowledge=KNOWLEDGE)
    assert covey_json(office, "knowledge", "sync")[0]["indexed"] == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_sync_within_a_file_and_the_next_goes_on(office, start, number):
    notes = {f"handbook/{n:03}.txt": f"Note {n}." for n in range(200)}
    write_files(office, notes | {"tools/stalling.py": STALLING, "stall": ""})
    process = start("knowledge", "sync")
    assert process.stderr.readline() == "ready\n"
    process.send_signal(number)
    assert (process.wait(), process.stderr.read().strip()) == (128 + number, "")

    (office / "stall").unlink()
    (report,) = covey_json(office, "knowledge", "sync")
    assert (report["files"], report["indexed"]) == (202, 102)


def test_a_run_shows_its_citations_apart_from_its_result(office, emulator):
    write_files(office, {"agents/helper.md": HELPER})
    (passage,) = covey_json(office, "knowledge", "search", "handbook", "parents")
    answer = f'They get "sixteen weeks off" [{passage["id"]}].'
    emulator.script(Say(calls=[("search_knowledge", {"query": "parents"})]), answer)
    done = covey_command(office, "run", "helper", "How long?", "--id", "r")
    assert done.stdout == f"{answer}\n"
    assert done.stderr == f"[{passage['id']}] handbook/leave.md, Leave > Parents, line 5\n"
    (cited,) = covey_json(office, "show", "r")["citations"]
    assert cited.items() >= PARENTS.items()


def test_check_names_an_unknown_collection_with_its_line(office):
    write_files(office, {"agents/helper.md": HELPER.replace("[handbook]", "[handbok]")})
    (problem,) = covey_json(office, "check", code=2)["problems"]
    assert (problem["file"], problem["line"]) == ("agents/helper.md", 3)
    assert 'unknown collection "handbok". Did you mean "handbook"?' in problem["message"]


@pytest.mark.parametrize(
    ("untrusted", "policy", "listed"),
    [
        (False, {}, []),
        (True, {}, ["read(handbook)"]),
        (False, {"untrusted": ["read(handbook/hr/**)"]}, ["read(handbook/hr/**)"]),
        (True, {"trusted": ["search_knowledge"]}, ["read(handbook)"]),
        (True, {"deny": ["search_knowledge", "read_knowledge"]}, []),
    ],
)
def test_check_lists_an_untrusted_collection_as_a_source(office, untrusted, policy, listed):
    write_files(office, {"agents/helper.md": HELPER})
    knowledge = {"handbook": {"paths": ["handbook"], "untrusted": untrusted}}
    configure(office, knowledge=knowledge, policy=policy)
    exposures = covey_json(office, "check")["exposures"]
    assert [(e["agent"], source) for e in exposures for source in e["sources"]] == [
        ("helper", source) for source in listed
    ]


def test_doctor_says_when_documents_need_the_extra(office):
    def finding(code):
        found = covey_json(office, "doctor", code=code)
        return next(each for each in found if each["subject"] == "knowledge handbook")

    write_files(office, {"handbook/a.pdf": b"", "handbook/b.docx": b""})
    assert finding(0) == {"subject": "knowledge handbook", "state": "ok", "detail": "4 files"}
    uninstall = "import sys\nsys.modules.update(pypdfium2=None, docx=None)"
    write_files(office, {"tools/uninstall.py": uninstall})
    assert finding(1)["detail"].startswith("2 PDF or Word files need the documents extra.")
