"""The files that need the `documents` extra, in a collection."""

import docx
import pytest

from tests.documents.test_pdf import pdf
from tests.documents.test_word import saved
from tests.support import write_files


@pytest.mark.slow
async def test_pdf_and_word_files_are_found_and_a_scan_is_named(office, project):
    (policy := docx.Document()).add_heading("Laptops", 1)
    policy.add_paragraph("Computers are replaced after four years.")
    manual = pdf([["Welcome"], ["The fire exit is behind the kitchen."]], [("Safety", 2, None, [])])
    files = {"manual.pdf": manual, "policy.docx": saved(policy), "scan.pdf": pdf([[]])}
    write_files(project / "handbook", files)
    handbook = office().knowledge("handbook")

    assert [*(await handbook.sync()).unreadable] == ["handbook/scan.pdf"]
    found = [*await handbook.search("fire exits"), *await handbook.search("replacing a computer")]
    assert [(each.source, each.location, each.text) for each in found] == [
        ("handbook/manual.pdf", "Safety, page 2", "The fire exit is behind the kitchen."),
        ("handbook/policy.docx", "Laptops", "Computers are replaced after four years."),
    ]
