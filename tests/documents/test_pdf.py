from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.documents import Chunk, Unreadable, passages


def pdf(pages, outline=(), trailer=""):
    """Pages are lists of lines. A bookmark is (title, page, line or None, children)."""
    objects = ["<</Type/Catalog/Pages 2 0 R/Outlines 3 0 R>>", "", ""]
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"

    def add(body=""):
        objects.append(body)
        return len(objects)

    def add_page(lines):
        text = "BT /F 10 Tf 20 TL 50 720 Td " + " ".join(f"({each})'" for each in lines) + " ET"
        content = add(f"<</Length {len(text)}>>stream\n{text}\nendstream")
        box = "/MediaBox[0 0 600 800]"
        return add(f"<</Type/Page/Parent 2 0 R{box}/Resources{font}/Contents {content} 0 R>>")

    def add_bookmarks(entries):
        following = None
        for title, page, line, children in reversed(entries):
            view = "/Fit" if line is None else f"/XYZ 0 {712 - 20 * line} 0"
            links = add_bookmarks(children) + (f"/Next {following} 0 R" if following else "")
            following = add(f"<</Title({title})/Dest[{kids[page - 1]} {view}]{links}>>")
        return f"/First {following} 0 R" if following else ""

    kids = [f"{add_page(lines)} 0 R" for lines in pages]
    objects[1] = f"<</Type/Pages/Count {len(kids)}/Kids[{' '.join(kids)}]>>"
    objects[2] = f"<<{add_bookmarks(outline)}>>"
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    end = f"trailer<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF"
    return (body + table + end).encode()


def test_passages_keep_to_their_pages():
    assert passages("a.pdf", pdf([["One", "two"], [], ["A hyphen-", "ated word"]])) == [
        Chunk("One\ntwo", page=1),
        Chunk("A hyphenated word", page=3),
    ]


def test_the_outline_gives_the_headings():
    pages = [
        ["Leave", "Intro", "1 Leave", "25 days", "SICK DAYS", "Call us"],
        ["by ten", "What you earn", "Monthly"],
    ]
    outline = [("Leave", 1, 2, [("Sick days", 1, None, [])]), ("Pay", 2, 1, [])]

    assert passages("a.pdf", pdf(pages, outline)) == [
        Chunk("Leave\nIntro", page=1),
        Chunk("25 days", "1 Leave", 1),
        Chunk("Call us", "1 Leave > SICK DAYS", 1),
        Chunk("by ten", "1 Leave > SICK DAYS", 2),
        Chunk("What you earn\nMonthly", "Pay", 2),
    ]


def test_a_page_number_above_a_heading_is_no_passage():
    data = pdf([["7", "Days", "25"]], [("Days", 1, 1, [])])

    assert passages("a.pdf", data) == [Chunk("25", "Days", 1)]


def test_threads_read_at_the_same_time():
    files = [pdf([[f"File {n}"]] * 5) for n in range(40)]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda data: passages("a.pdf", data)[4].text, files))

    assert found == [f"File {n}" for n in range(40)]


LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<00><00>]"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pdf([[], [" "]]), "may be a scan"),
        (lambda: pdf([["Secret"]], trailer=LOCK), "locked"),
        (lambda: pdf([["Text"]])[:100], "damaged"),
        (lambda: b"<html>Sign in</html>", "not a PDF"),
        pytest.param(lambda: pdf([[]] * 5001), "over 5,000 pages", marks=pytest.mark.slow),
    ],
)
def test_an_unreadable_pdf_gets_its_cause(make, message):
    with pytest.raises(Unreadable, match=message):
        passages("a.pdf", make())
