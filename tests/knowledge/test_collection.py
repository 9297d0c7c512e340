"""Indexing and searching a collection."""

import asyncio
import os
import sys
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import covey
from covey.knowledge.index import Index
from tests.support import write_files
from tests.support.checks import check_project
from tests.support.servers import sql, stored_in

pytestmark = pytest.mark.both_stores


async def sources(runtime, query, **options):
    return [each.source for each in await runtime.knowledge("handbook").search(query, **options)]


class Topics:
    """Embeds a text by whether it is about families or money, and notes what it was given."""

    name = "topics"

    def __init__(self, fail_after=None):
        self.texts, self.fail_after = [], fail_after

    def embed(self, texts):
        if self.fail_after is not None and len(self.texts) > self.fail_after:
            raise covey.CoveyError("out of memory")
        self.texts += texts
        topics = (("parents", "baby"), ("refunded", "money"))
        return [[sum(word in text for word in words) for words in topics] for text in texts]


async def test_a_passage_has_its_file_its_heading_and_its_lines(office):
    (found,) = await office().knowledge("handbook").search("How long is a parent off?", limit=1)
    assert (found.source, found.text) == (
        "handbook/leave.md",
        "New parents get sixteen weeks off, on full pay.",
    )
    assert (found.location, 0 < found.score <= 1) == ("Leave > Parents, line 7", True)


@pytest.mark.parametrize(
    ("language", "text", "query"),
    [
        ("english", "We reimburse travellers.", "reimbursements"),
        ("german", "Die Häuser sind versichert.", "Haus"),
        ("english", "员工每年有二十五天带薪年假。", "年假有几天"),
        ("english", "経費は二週間以内に精算されます。", "経費の精算"),
        ("english", "พนักงานมีวันลาพักร้อน", "วันลา"),
        ("english", "Ask IT for a laptop.", "IT"),
        ("english", "We match 401(k) contributions.", "401k"),
        ("english", "Your W2 is mailed.", "W-2"),
        ("english", "E-4012 means that it expired.", "E4012"),
        ("english", "Up to $1,500.", "1500"),
        ("english", "José Müller is in Zürich.", "Muller"),
        ("english", "Send your resume.", "résumés"),
        ("french", "La salle est réservée.", "réserver"),
    ],
)
async def test_words_are_found_in_other_forms_and_without_spaces(
    office, project, language, text, query
):
    write_files(project, {"handbook/other.txt": text})
    assert await sources(office(handbook={"language": language}), query) == ["handbook/other.txt"]


@pytest.mark.parametrize("is_large", [False, True])
async def test_a_changed_or_deleted_file_gives_no_stale_passage(
    office, project, monkeypatch, is_large
):
    monkeypatch.setattr("covey.knowledge.files.SETTLE_SECONDS", 0 if is_large else 2)
    monkeypatch.setattr("covey.knowledge.collection.MAX_FILES_ALWAYS_LISTED", 0 if is_large else 9)
    handbook, file = office().knowledge("handbook"), project / "handbook/expenses.txt"
    assert "two weeks" in (await handbook.search("receipts"))[0].text

    before = file.stat()
    file.with_name("new").write_text(file.read_text().replace("two", "six"))
    file.with_name("new").replace(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "six weeks" in (await handbook.search("receipts"))[0].text
    file.unlink()
    assert await handbook.search("receipts") == []


async def test_only_new_content_is_indexed_and_old_content_is_removed(office, project, journal):
    embedder = Topics()
    first = await office(embedder=embedder).knowledge("handbook").sync()
    assert (first.files, first.passages, first.indexed) == (3, 5, 3)

    (project / "handbook/leave.md").rename(project / "handbook/holidays.md")
    (project / "handbook/expenses.txt").write_text("Nothing is paid back.")
    embedder.texts.clear()
    second = await office(embedder=embedder).knowledge("handbook").sync()
    assert (second.indexed, second.removed, embedder.texts[1:]) == (1, 1, ["Nothing is paid back."])
    assert sql(journal, "SELECT count(*) FROM passages") == [(5,)]


async def test_an_interrupted_sync_goes_on(office, project):
    write_files(project, {f"handbook/{n}.txt": f"Rule {n}." for n in range(100)})
    broken, working = Topics(fail_after=40), Topics()
    with pytest.raises(covey.CoveyError, match="out of memory"):
        await office(embedder=broken).knowledge("handbook").sync()
    steps = []
    report = (
        await office(embedder=working).knowledge("handbook").sync(lambda *done: steps.append(done))
    )
    assert (report.passages, steps[-1]) == (105, (103, 103))
    assert {*broken.texts} & {*working.texts} == {"width"}


async def test_an_embedder_finds_what_shares_no_word(office):
    assert (
        await sources(office(), "a baby"),
        await sources(office(embedder=Topics()), "a baby"),
    ) == (
        [],
        ["handbook/leave.md"],
    )


async def test_a_provider_can_embed(office):
    async def embeddings(request):
        body = await request.json()
        assert (body["model"], request.headers["Authorization"]) == ("small", "Bearer a-test-key")
        data = [{"index": n, "embedding": e} for n, e in enumerate(Topics().embed(body["input"]))]
        return web.json_response({"data": data[::-1]})

    app = web.Application()
    app.router.add_post("/v1/embeddings", embeddings)
    async with TestServer(app) as server:
        env = {"OPENAI_BASE_URL": str(server.make_url("/v1")), "OPENAI_API_KEY": "a-test-key"}
        settings = {"env": env, "memory": {"embedder": "openai/small"}}
        assert await sources(office(**settings), "money") == ["handbook/expenses.txt"]
        env["OPENAI_BASE_URL"] += "/wrong"
        with pytest.raises(covey.CoveyError, match="openai/small gave no embeddings"):
            await sources(office(**settings), "money")


async def test_an_unreadable_file_is_named_and_stops_nothing(office, project, tmp_path, caplog):
    (project / "handbook/scan.pdf").write_bytes(b"%PDF-1.4 no more")
    (project / "handbook/old.txt").write_bytes("café".encode("cp1252"))
    (project / "handbook/photo.png").write_bytes(b"\x89PNG")
    (tmp_path / "diary.txt").write_text("receipts")
    (project / "handbook/link.txt").symlink_to(tmp_path / "diary.txt")
    os.mkfifo(project / "handbook/pipe.txt")
    made = office()
    assert [await sources(made, "receipts") for _ in range(2)] == [["handbook/expenses.txt"]] * 2
    assert (caplog.text.count("scan.pdf"), caplog.text.count("photo.png")) == (1, 0)
    report = await made.knowledge("handbook").sync()
    assert [each.partition("/")[2] for each in report.unreadable] == [
        "link.txt",
        "old.txt",
        "photo.png",
        "pipe.txt",
        "scan.pdf",
    ]
    assert await sources(office(handbook={"encoding": "cp1252"}), "café") == ["handbook/old.txt"]


@pytest.mark.sqlite_only
async def test_credentials_and_denied_files_are_never_indexed(office, project, journal):
    names = ["prod.env", ".env", "id_rsa", ".aws/notes.txt", "drafts/a.md"]
    write_files(project / "handbook", dict.fromkeys(names, "The director has a canary."))
    (project / "handbook/pay.md").symlink_to("hr/salaries.md")
    made = office(handbook={"exclude": "**/drafts"}, policy={"deny": ["read(handbook/HR/**)"]})
    assert await sources(made, "director") == []
    await made.aclose()
    stored = stored_in(journal)
    assert (b"sixteen" in stored, b"director" in stored) == (True, False)


@pytest.mark.sqlite_only
async def test_an_encrypted_journal_has_no_text_in_the_clear(office, journal):
    made = office(journal_key="a long enough passphrase", embedder=Topics())
    assert await sources(made, "sixteen")
    await made.aclose()
    assert not any(word in stored_in(journal) for word in (b"sixteen", b"handbook", b"topics"))


async def test_a_passage_that_was_changed_in_the_journal_is_indexed_again(office, journal):
    made = office()
    await made.knowledge("handbook").sync()
    sql(journal, "UPDATE passages SET content = (SELECT min(content) FROM passages)")
    for each in (made, office()):
        assert "Receipts" in (await each.knowledge("handbook").search("receipts"))[0].text


@pytest.mark.parametrize(
    ("reader", "sees"),
    [
        ({}, False),
        ({"user": "ann"}, True),
        ({"user": "bob", "labels": {"team": "sales"}}, False),
        ({"labels": {"team": "hr", "site": "a"}}, True),
    ],
)
@pytest.mark.parametrize("embedder", [None, Topics()])
async def test_documents_can_be_restricted(office, project, reader, sees, embedder):
    write_files(project, {"handbook/hr/b.md": "The director is refunded."})
    access = [{"paths": "handbook/hr", "users": ["ann"], "labels": {"team": "hr"}}]
    found = await sources(
        office(handbook={"access": access}, embedder=embedder), "director money", **reader
    )
    assert any("hr/" in each for each in found) == sees


async def test_searches_that_start_together_index_once(office):
    made = office(embedder=(embedder := Topics()))
    await asyncio.gather(*(sources(made, "sick") for _ in range(5)))
    assert sum("manager" in text for text in embedder.texts) == 1


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"paths": ["../other"]}, "from the project's folder down"),
        ({"paths": []}, "paths"),
        ({"language": "klingon"}, 'unknown language "klingon"'),
        ({"access": [{"paths": "a"}]}, "should have users or labels"),
        ({"access": [{"paths": "hr", "users": "ann"}]}, "hide nothing.* such as handbook/hr"),
    ],
)
async def test_mistaken_settings_are_named(office, settings, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        office(handbook=settings)


async def test_an_unknown_collection_and_a_missing_folder_are_named(office):
    with pytest.raises(covey.ConfigError, match='Did you mean "handbook"'):
        office().knowledge("handbok")
    report = await office(handbook={"paths": "handbok/**"}).knowledge("handbook").sync()
    assert report.unreadable == {"handbok/**": "No such file or directory"}


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ("paths: [handbook, 'handbook/*.pdf']", "handbook/*.pdf"),
        ("paths: handbook, exclude: [hr, handbook/leave.md]", "hr"),
        ("paths: handbook, access: [{paths: [handbook/hr, handbook/x], users: a}]", "handbook/x"),
    ],
)
async def test_a_pattern_that_matches_no_file_is_named(project, settings, pattern):
    write_files(project, {"covey.yaml": f"knowledge:\n  handbook: {{{settings}}}\n"})
    (warning,) = [each for each in await check_project(project) if "no file" in each.message]
    assert (warning.line, f" {pattern}: " in warning.message) == (2, True)
    async with covey.Runtime.load(project) as made:
        assert [*(await made.knowledge("handbook").sync()).unreadable] == [pattern]


async def test_a_sync_names_one_file_of_each_type_that_it_skips(office, project):
    write_files(project / "handbook", dict.fromkeys(["a.eml", "b.eml", "c.epub"], "Text."))
    skipped = (await office().knowledge("handbook").sync()).unreadable
    assert [*skipped] == ["handbook/a.eml", "handbook/c.epub"]
    assert skipped["handbook/a.eml"].endswith("(1 more like it)")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
async def test_a_name_that_is_not_utf8_is_named_and_stops_nothing(office, project):
    write_files(project / "handbook", dict.fromkeys(["caf\udce9.md", "\udce9/a.md"], "Receipts."))
    made = office()
    assert await sources(made, "receipts") == ["handbook/expenses.txt"]
    report = await made.knowledge("handbook").sync()
    assert [*report.unreadable] == ["handbook/\\udce9/a.md", "handbook/caf\\udce9.md"]


async def test_the_folders_inside_a_collection_are_searched_by_name(office):
    assert await sources(office(), "hr handbook") == ["handbook/hr/salaries.md"]


async def test_a_switched_link_gives_no_stale_passage(office, project, monkeypatch):
    monkeypatch.setattr("covey.knowledge.collection.MAX_FILES_ALWAYS_LISTED", 0)
    write_files(project, {"v1/a.md": "Mileage is 30 cents.", "v2/a.md": "Mileage is 45 cents."})
    handbook = office(handbook={"paths": "current"}).knowledge("handbook")
    for version, rate in (("v1", "30"), ("v2", "45")):
        (project / "current").unlink(missing_ok=True)
        (project / "current").symlink_to(version)
        assert rate in (await handbook.search("mileage"))[0].text


@pytest.mark.sqlite_only
async def test_first_searches_on_several_event_loops_index_once(office):
    made, ready = office(embedder=(embedder := Topics())), threading.Barrier(3)

    def search():
        ready.wait()
        return asyncio.run(sources(made, "sick", limit=1))

    found = await asyncio.gather(*(asyncio.to_thread(search) for _ in range(3)))
    assert (found, embedder.texts.count("width")) == ([["handbook/leave.md"]] * 3, 1)


async def test_a_search_starts_again_if_a_sync_replaces_its_passages(office, project, monkeypatch):
    handbook, loop = office().knowledge("handbook"), asyncio.get_running_loop()
    by_words = Index.by_words

    def overtaken(*arguments):
        monkeypatch.setattr(Index, "by_words", by_words)
        ranking = by_words(*arguments)
        (project / "handbook/expenses.txt").write_text("Receipts are not needed.")
        asyncio.run_coroutine_threadsafe(handbook.sync(), loop).result()
        return ranking

    monkeypatch.setattr(Index, "by_words", overtaken)
    assert [each.text for each in await handbook.search("receipts")] == ["Receipts are not needed."]
