import random

import pytest

from covey.documents import Chunk, passages


def texts(text, name="a.txt"):
    return [each.text for each in passages(name, text.encode())]


def test_a_text_at_the_limit_is_one_passage():
    body = "a" * 1500 + "\n\n" + "b" * 498

    assert passages("a.md", f"# Title\n\n{body}\n\n".encode()) == [
        Chunk(body, "Title", lines=(3, 5))
    ]


@pytest.mark.parametrize(
    ("unit", "separator"),
    [
        ("One sentence. Another\nline of it. And more", "\n\n"),
        ("A wrapped line\nends here.", "\n"),
        ("| One. Two | three |", "\n"),
        ('He said "it costs 3.50 a day."', " "),
        ("休暇は、年に二十五日です。", ""),
        ("यह एक वाक्य है।", " "),
        ("word", " "),
    ],
)
def test_cuts_fall_at_the_best_kind_of_break(unit, separator):
    found = texts(separator.join([unit] * 1500))

    assert all(each.strip().startswith(unit) and each.endswith(unit) for each in found)
    assert all(1200 < len(each) < 1800 for each in found)


def test_a_text_just_over_the_limit_is_halved():
    assert [len(each) for each in texts("\n\n".join(["x" * 98] * 22))] == [1098, 1098]


def test_a_text_without_breaks_is_cut_at_the_length():
    found = texts("x" * 100_000)

    assert "".join(found) == "x" * 100_000
    assert max(map(len, found)) <= 2000


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a.md", "```\n" + "# not a heading\n\n" * 110 + "```"),
        ("a.rst", "Example::\n" + "\n    print(1, 2)\n" * 110 + "    pass"),
        ("a.py", "def f():\n" + "    print(1, 2)\n\n" * 110 + "    pass"),
    ],
    ids=["md", "rst", "py"],
)
def test_a_code_block_that_fits_stays_whole(name, code):
    assert code in texts(f"{'a' * 700}\n\n{code}\n\n{'b' * 700}", name)


@pytest.mark.parametrize("seed", range(20))
def test_passages_hold_all_the_text_once_and_know_their_lines(seed):
    pick = random.Random(seed)
    breaks = [" ", ". ", "。", "\n", "\n\n", "\n\n    ", " " * 2500, "\n```\n", "\f", "\u2028"]
    text = "".join(
        str(n).ljust(pick.choice([5, 40, 40, 300, 1900, 2600]), "x") + pick.choice(breaks)
        for n in range(80)
    )

    found = passages(("a.txt", "a.md")[seed % 2], text.encode())

    assert "".join("".join(each.text for each in found).split()) == "".join(text.split())
    lines = text.split("\n")
    for each in found:
        first, last = each.lines
        assert 0 < len(each.text) <= 2000
        assert each.text in "\n".join(lines[first - 1 : last])
        assert each.text.count("\n") == last - first


def test_a_short_paragraph_joins_the_neighbour_that_has_room():
    found = texts("\n\n".join(["a" * 1700, "short", "b" * 1999, "c" * 1700, "end"]))

    assert [len(each) for each in found] == [1707, 1999, 1705]
