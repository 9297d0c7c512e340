import pytest

from covey.documents import Chunk, passages


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("above", ["", "Prices, net\n\n", "sep=;\n"])
def test_each_passage_has_the_header_and_whole_rows(separator, above):
    header = above + separator.join(["id", '"long\nnote"', "price"]) + "\n"
    rows = [separator.join([f"row{n}", '"One.\n\nTwo, ""three"""', "1.50"]) for n in range(300)]
    text = header + "\n".join(rows)

    found = passages("a.csv", text.encode())

    assert len(found) > 3
    assert all(each.text.startswith(header + "row") and len(each.text) <= 2000 for each in found)
    bodies = [each.text.removeprefix(header) for each in found]
    assert "\n".join(bodies) == "\n".join(rows)
    lines = text.split("\n")
    assert bodies == ["\n".join(lines[each.lines[0] - 1 : each.lines[1]]) for each in found]


def test_a_small_table_is_one_passage():
    assert passages("a.tsv", b"a\tb\n1\t2\n") == [Chunk("a\tb\n1\t2", lines=(1, 2))]


def test_an_unclosed_quote_loses_no_text():
    found = passages("a.csv", b'id,note\n1,"open\n' + (b"2," + b"x" * 200 + b"\n") * 1000)

    assert sum(each.text.count("x") for each in found) == 200_000
    assert all(each.text.startswith("id,note\n") for each in found)


def test_a_very_long_header_is_not_repeated():
    found = passages("a.csv", b"name," * 300 + b"\n" + (b"1," * 300 + b"\n") * 10)

    assert sum(each.text.count("name") for each in found) == 300
