import pytest

from covey.documents import Chunk, passages


def sections(name, text):
    return [(each.heading, each.text) for each in passages(name, text.encode())]


def test_markdown_passages_follow_the_headings():
    text = (
        "Intro\n# The *Handbook*\n## [Leave](leave.md) &amp; `pay`\n\n25 days.\n\n### Empty\n"
        "Travel\n------\nBy train.\n\n- ```\n  # code\n  ```\n# End\nBye.\n"
    )

    assert passages("a.md", text.encode()) == [
        Chunk("Intro", lines=(1, 1)),
        Chunk("25 days.", "The Handbook > Leave & pay", lines=(5, 5)),
        Chunk("Empty", "The Handbook > Leave & pay > Empty", lines=(7, 7)),
        Chunk("By train.\n\n- ```\n  # code\n  ```", "The Handbook > Travel", lines=(10, 14)),
        Chunk("Bye.", "End", lines=(16, 16)),
    ]


@pytest.mark.parametrize(
    "text", ["> # Quoted\n> text", "> Quoted\n---", "Two\nlines\n---", "# " + "long " * 120 + "end"]
)
def test_what_only_looks_like_a_heading_stays_text(text):
    assert sections("a.md", text) == [("", text)]


@pytest.mark.parametrize("head", ['---\ntitle: "Leave"\n---', "+++\ntitle = 'Leave'\n+++"])
def test_the_frontmatters_title_is_the_top_heading(head):
    assert passages("a.md", f"{head}\n# Leave\nA\n## Sick\nB".encode()) == [
        Chunk("A", "Leave", lines=(5, 5)),
        Chunk("B", "Leave > Sick", lines=(7, 7)),
    ]


def test_other_frontmatter_stays_text():
    head = "---\n# A comment\nowner: Ann\n---"

    assert sections("a.md", f"{head}\n# Leave\nA") == [("", head), ("Leave", "A")]


def test_rst_levels_follow_the_order_of_the_adornments():
    text = "=====\n Book\n=====\nLeave\n=====\nA\n\n-----\n\nB\n\nSick\n~~~~\nC\n\nPay\n===\nD\n"

    assert passages("a.rst", text.encode()) == [
        Chunk("A\n\n-----\n\nB", "Book > Leave", lines=(6, 10)),
        Chunk("C", "Book > Leave > Sick", lines=(14, 14)),
        Chunk("D", "Book > Pay", lines=(18, 18)),
    ]


def test_html_gives_only_visible_text():
    page = (
        "<title>Book</title><script>no</script><h2>Leave</h2><p>25 days<b hidden>no</b></p>"
        "<!-- no --><h2>Pay</h2><table><tr><th>Grade<th>Pay<tr><td>A<td>10</table>"
    )

    assert passages("a.html", page.encode()) == [
        Chunk("25 days", "Book > Leave"),
        Chunk("| Grade | Pay |\n| --- | --- |\n| A | 10 |", "Book > Pay"),
    ]


def test_a_pages_text_is_not_read_as_markdown():
    page = "<h1>#1 &lt;b&gt; __init__</h1><p># of days<p>```<p>&lt;!--<p>a<br>---<h1>Next</h1>b"

    assert sections("a.html", page) == [
        ("#1 <b> __init__", "# of days\n\n```\n\n<!--\n\na\n---"),
        ("Next", "b"),
    ]
