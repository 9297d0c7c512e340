import csv
import io
import json
import random
import tracemalloc
from datetime import date
from decimal import Decimal
from enum import IntEnum
from typing import Literal

import pytest
from pydantic import BaseModel

from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.rows import Row, read_rows
from covey.types.errors import ConfigError

PEOPLE = [{"name": "Søren", "code": "0150"}, {"name": "Inès", "code": "=1+1"}]


@pytest.fixture
def read(tmp_path):
    def rows(data, name="rows.csv", max_bytes=1_000_000, schema=None, expected=(), **format):
        path = tmp_path / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        options = {"schema": schema, "expected": expected, "format": FileFormat.of(format)}
        return list(read_rows(path, name, max_bytes=max_bytes, **options))

    return rows


def values(rows):
    assert [row.problem for row in rows if row.problem] == []
    return [row.value for row in rows]


def typed(**types):
    return {"properties": {name: {"type": kind} for name, kind in types.items()}}


def test_a_sheet_as_a_european_spreadsheet_saves_it(read):
    text = (
        "Applications, March;;\r\n;;\r\n Name ;Postcode;Note\r\n"
        'Søren;0150;"one; two"\r\n\r\nInès;00100;=1+1\r\n'
    )
    assert read(text.encode("cp1252"), encoding="cp1252") == [
        Row(4, {"Name": "Søren", "Postcode": "0150", "Note": "one; two"}),
        Row(6, {"Name": "Inès", "Postcode": "00100", "Note": "=1+1"}),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "name,code\nSøren,0150\nInès,=1+1",
        "sep=|\nname|code\nSøren|0150\nInès|=1+1\n",
        "\n\nname,code,,\n,,,\nSøren,0150,,\nInès,=1+1\n\n",
        'name, code\nSøren, 0150\n"Inès", "=1+1"\n',
        "People\nname,code\nSøren,0150\nInès,=1+1\n",
        "People, March\n\nname\tcode\nSøren\t0150\nInès\t=1+1\n",
        "People,\nAs of March,\n,\nname,code\nSøren,0150\nInès,=1+1\n\x1a",
        "name,code\r\r\nSøren,0150\r\r\nInès,=1+1\r\r\n",
    ],
)
def test_layouts(read, text):
    assert values(read(text)) == PEOPLE


def test_remarks_above_the_header_and_short_rows(read):
    rows = read("Exported:,2024-03-01\na,b,c\n1,2,3\n4,5,6\n7\n")
    assert [(row.line, *row.value.values()) for row in rows] == [
        (3, "1", "2", "3"),
        (4, "4", "5", "6"),
        (5, "7", "", ""),
    ]


def test_unusual_headers(read):
    assert values(read(",a\n0,x\n")) == [{"column_1": "0", "a": "x"}]
    assert values(read("# of items,2024\n1,2\n")) == [{"# of items": "1", "2024": "2"}]


def test_hints_find_the_header_and_spell_it(read):
    text = "Owner,Bob\n\nCustomer ID,Other Thing\n7,x\n"
    assert values(read(text, expected=["customer_id"])) == [
        {"customer_id": "7", "Other Thing": "x"}
    ]
    assert values(read("Name,name\na,b\n", expected=["name"])) == [{"Name": "a", "name": "b"}]


def test_a_cell_that_equals_a_hint_is_not_the_header(read):
    assert len(read("field,kind\nage,int\nid,text\nx,y\n", expected=["id"])) == 3


@pytest.mark.parametrize(
    "cells",
    [
        ["Hello, world", "Goodbye", "a; b | c"],
        ["Plain", "One, two", "Three, four", "Five"],
        ["1,5", "2,5"],
        ['"Hi" she said', 'a 5" nail'],
        ["Smith, John"],
    ],
)
def test_one_column_keeps_its_separators(read, cells):
    assert values(read("\n".join(["prompt", *cells]))) == [{"prompt": cell} for cell in cells]


def test_a_hint_settles_what_could_be_a_title(read):
    text = "Name\nSmith, John\nDoe, Jane\n"
    with pytest.raises(ConfigError, match=r'rows.csv:1: "Name" could be a title'):
        read(text)
    assert values(read(text, expected=["name"])) == [{"name": "Smith, John"}, {"name": "Doe, Jane"}]
    assert values(read("My list\n\nname\nBo\n", expected=["name"])) == [{"name": "Bo"}]


def test_quoted_line_breaks_and_long_cells(read):
    long = "x" * 200_000
    assert read(f'a,b\r\n"one\r\n\r\n""two""",{long}\r\n3,4\r\n') == [
        Row(2, {"a": 'one\n\n"two"', "b": long}),
        Row(5, {"a": "3", "b": "4"}),
    ]


def test_spaces_and_quotations_typed_by_hand(read):
    assert values(read('a,b,c\n "1\n2" , 3,"Hi" she said\n')) == [
        {"a": "1\n2", "b": " 3", "c": '"Hi" she said'}
    ]


def test_a_last_row_of_totals_is_not_run(read):
    rows = read("name,amount\nTotal,5\nBo,2\nTotal,7\n")
    assert [bool(row.problem) for row in rows] == [False, False, True]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "name\r" + "Bo\r" * 30_000 + "Иван\r"),
        ("rows.jsonl", '{"name": "Bo"}\r\n' * 30_001 + '{"name": "Иван"}'),
        ("rows.json", "[" + "\n" * 30_001 + '{"name": "Иван"}]'),
        ("rows.yaml", "\n" * 30_001 + "- name: Иван"),
    ],
    ids=["csv", "jsonl", "json", "yaml"],
)
def test_another_encoding_is_refused_at_its_line_until_it_is_named(read, name, text):
    with pytest.raises(ConfigError) as caught:
        read(text.encode("cp1251"), name)
    assert str(caught.value) == (
        f"{name}:30002: not valid UTF-8 (byte 0xC8). Save it as UTF-8 "
        '("CSV UTF-8" in Excel), or name its encoding, such as --encoding cp1252.'
    )
    assert read(text.encode("cp1251"), name, encoding="cp1251")[-1] == Row(30_002, {"name": "Иван"})


def test_a_file_that_was_saved_again_with_a_mark_goes_by_the_mark(read):
    assert values(read("a\né".encode("utf-8-sig"), encoding="cp1252")) == [{"a": "é"}]


class Level(IntEnum):
    LOW = 1


class Address(BaseModel):
    city: str


class Application(BaseModel):
    code: str
    age: int | None = None
    score: float | None
    member: bool = False
    level: Level = Level.LOW
    kind: Literal["1", "2"] = "1"
    born: date | None = None
    amount: Decimal = Decimal(0)
    tags: list[str] = []
    home: Address | None = None


def test_a_pydantic_schema_types_the_cells(read):
    text = (
        "Code;Age;Score;Member;Level;Kind;Born;Amount;Tags;Home;Other\n"
        '0150;41;1.234,5;TRUE;1;2;1990-01-02;0.10;["a"];{"city": "Oslo"};7\n'
        ";;;;;;;;;;\n"
        ";;;;;;;;;;8\n"
    )
    first, second = values(read(text, schema=Application.model_json_schema()))
    assert first == {
        "code": "0150",
        "age": 41,
        "score": 1234.5,
        "member": True,
        "level": 1,
        "kind": "2",
        "born": "1990-01-02",
        "amount": "0.10",
        "tags": ["a"],
        "home": {"city": "Oslo"},
        "Other": "7",
    }
    assert second == {"code": "", "score": None, "Other": "8"}


def test_references_that_loop_or_lead_nowhere(read):
    properties = {"a": {"$ref": "#/$defs/a"}, "b": {"$ref": "#/no"}, "c": {"type": "integer"}}
    definitions = {"row": {"properties": properties}, "a": {"$ref": "#/$defs/a"}}
    schema = {"$ref": "#/$defs/row", "$defs": definitions}
    assert values(read("a,b,c\n1,2,3\n", schema=schema)) == [{"a": "1", "b": "2", "c": 3}]


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("number", "12,5", 12.5),
        ("number", "0,125", 0.125),
        ("number", "3.142", 3.142),
        ("number", "1,234.5", 1234.5),
        ("number", "1.234.567", 1234567),
        ("number", "\u22121\xa0234,5", -1234.5),
        ("number", "1'234.50", 1234.5),
        ("number", "1,5E+03", 1500.0),
        ("integer", "12,34,567", 1234567),
        ("integer", "1,234", 1234),
        ("integer", " 12.0 ", 12),
        ("integer", "12345678901234567890", 12345678901234567890),
        ("boolean", "No", False),
        (["integer", "null"], "NULL", None),
        (["integer", "string"], "007", "007"),
    ],
)
def test_typed_cells(read, kind, cell, value):
    [row] = values(read(f"id\tn\nx\t{cell}\n", schema=typed(n=kind)))
    assert (row["n"], type(row["n"])) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "cell", "words"),
    [
        (
            "number",
            "1,234",
            "--decimal point for the first reading, or --decimal comma for the second.",
        ),
        ("number", "1.234", "could be 1.234 or 1234"),
        ("number", "$5", "Write a plain number"),
        ("number", "NaN", "Write a plain number"),
        ("number", "99999999999999.99", "more digits than a float can hold"),
        ("number", "1,2,3", "Write a plain number"),
        ("number", "1e999", "too large"),
        ("integer", "2.5", "has a fraction"),
        ("integer", "1.23457E+11", "rounded by a spreadsheet"),
        ("boolean", "maybe", "Write true or false"),
        ("array", "a, b", "Write a JSON list"),
        ("array", "[1,", "not valid JSON"),
    ],
)
def test_an_unreadable_cell_fails_only_its_row(read, kind, cell, words):
    bad, good = read(f"id;n\nx;{cell}\ny;\n", schema=typed(n=kind))
    assert bad.problem.startswith(f'column "n": "{cell}" ')
    assert words in bad.problem
    assert bad.value == {"id": "x", "n": cell}
    assert good == Row(3, {"id": "y"})


@pytest.mark.parametrize(("other", "value"), [("2,5", 1.234), ("2.5", 1234)])
def test_other_numbers_settle_the_decimal_mark(read, other, value):
    rows = read(f"id;n\nx;1,234\ny;{other}\n", schema=typed(n="number"))
    assert [row["n"] for row in values(rows)] == [value, 2.5]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.txt"])
def test_json_lines(read, name):
    text = '{"a": "é\u2028"}\r\n\r\n[1]\r\n"text"'
    rows = read(text.encode("utf-16"), name)
    assert rows == [Row(1, {"a": "é\u2028"}), Row(3, [1]), Row(4, "text")]


def test_lists(read):
    expected = [Row(2, {"a": 1}), Row(4, "b")]
    assert read('[\n  {"a":\n 1},\n  "b"\n]\n', "rows.json") == expected
    assert read('[\n  {"a":\n 1},\n  "b"\n]\n', "rows.jsonl") == expected
    assert read("# Cases\n- a: 1\n\n- b\n", "rows.yaml") == expected


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", "a,b, a\n1,2,3\n", ':1: 2 columns have the header "a"'),
        ("a.csv", "a,b\n1,2\n3,4,5\n", ':3: more cells than the 2 headers on line 1; "5"'),
        ("a.csv", "a,b\nx,y,z\nu,v,w\n", ":2: more cells"),
        ("a.csv", 'a,b\n1,"2\n3,4\n', ":2: a cell opens with a double quote"),
        ("a.csv", 'a,b\n1,"2\n3,"4"\n', ":2: a cell opens with a double quote"),
        ("a.csv", 'a,b\n"1\n2","3\n4\n', ":3: a cell opens with a double quote"),
        ("a.csv", 'a,b\n1,"2,3" ""\n', ":2: a cell opens with a double quote"),
        ("a.csv", 'a,"b\n1,2\n', ":1: a cell opens with a double quote"),
        ("a.csv", 'a,b\n1,"say \\"hi\\""\n', ":2: a cell opens with a double quote"),
        ("a.csv", "Who,,Sum\nid,name,sum\n1,Bo,2\n", ":1: some columns have no header"),
        ("a.csv", "```csv\na,b\n1,2\n```\n", ":1: not a table. Remove the ```"),
        ("a.csv", "a,b\n1," + "é" * 500, ":2: this row is over the limit of 1,000 bytes"),
        ("a.csv", 'a,b\n1,"' + "x\n" * 600, ":2: this row is over the limit of 1,000 bytes"),
        ("a.csv", "a,b\n", ": no rows"),
        ("a.csv", "Title\n\na,b\n", ": no rows"),
        ("a.csv", "", ": no rows"),
        ("a.csv", b"a\n\xc3\xa9\n\xe9\n", ":3: not valid UTF-8"),
        ("a.csv", b"a\n\x81\n", ":2: not valid UTF-8"),
        ("a.csv", b"\x89PNG\r\n\0\0\0", ":1: binary"),
        ("a.xlsx", b"PK\x03\x04\0", ": a workbook or an archive, not text. Save the sheet as CSV"),
        ("a.jsonl", '{}\n{"a": 1,}\n', ":2: not valid JSON"),
        ("a.jsonl", '{}\n{"a": 1, "a": 2}\n', ':2: not valid JSON: duplicate key "a"'),
        ("a.jsonl", "{}\nNaN\n", ":2: not valid JSON: NaN"),
        ("a.jsonl", "[" * 200 + "]" * 200, ":1: nested deeper than the limit"),
        ("a.json", "[]", ": no rows"),
        ("a.yaml", "a: 1\n", ":1: should be a list"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_faults_of_the_file(read, name, data, words):
    with pytest.raises(ConfigError) as raised:
        read(data, name, max_bytes=1000)
    assert str(raised.value).startswith(name + words)


def test_what_is_not_a_file(tmp_path):
    with pytest.raises(ConfigError, match="x: cannot read this file: No such file"):
        next(read_rows(tmp_path / "x", "x", max_bytes=9))
    with pytest.raises(ConfigError, match="x: a folder, pipe or device"):
        next(read_rows(tmp_path, "x", max_bytes=9))


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_rows_stream(tmp_path, name):
    line = json.dumps({"a": "x" * 300}) if name.endswith("l") else "x" * 300 + ",1"
    (path := tmp_path / name).write_text(f"{line}\n" * 20_001)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(path, name, max_bytes=10_000)) >= 20_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


DATED = {"properties": {"on": {"type": "string", "format": "date"}}}


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d 00:00", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%B %d, %Y"],
)
def test_random_dates_come_back_in_iso_form(read, form):
    chance = random.Random(form)
    days = [date.fromordinal(chance.randint(700_000, 750_000)) for _ in range(100)]
    text = "n;on\n" + "".join(f"1;{day:{form}}\n" for day in days)
    assert [row["on"] for row in values(read(text, schema=DATED))] == [*map(str, days)]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (
            "01/02/2024",
            "could be 2024-01-02 or 2024-02-01. Pass --date-order mdy",
        ),
        ("01/02/2024 13/01/2024 01/13/2024", "could be"),
        ("31/02/2024", "Write a date"),
        ("31/01/24", "Write a date"),
        ("45366", "Write a date"),
    ],
)
def test_a_date_is_not_guessed(read, cells, words):
    text = "n;on\n" + "".join(f"1;{cell}\n" for cell in cells.split())
    assert words in read(text, schema=DATED)[0].problem


@pytest.mark.parametrize(
    ("decimal", "cell", "number"),
    [
        *[(".", "96,000", 96000), ("point", "96.000", 96), (".", "1,234.5", 1234.5)],
        *[(",", "96,000", 96), ("comma", "96.000", 96000), (",", "1.234,5", 1234.5)],
    ],
)
@pytest.mark.parametrize("separator", ",;")
def test_a_declared_decimal_mark_holds_for_every_cell(read, separator, decimal, cell, number):
    text = f'a{separator}b\n"{cell}"{separator}7\n'
    rows = read(text, schema=typed(a="number", b="integer"), decimal=decimal)
    assert values(rows) == [{"a": number, "b": 7}]


def test_a_round_sum_with_a_point_is_ambiguous_between_commas_too(read):
    rows = read("a,b\n96.000,1.800\n1.234,2\n", schema=typed(a="number", b="number"))
    assert [row.problem.count("--decimal comma") for row in rows] == [1, 1]


def test_a_cell_that_contradicts_the_declared_mark_fails(read):
    (row,) = read("a;b\n0.35;1\n", schema=typed(a="number"), decimal=",")
    assert '"0.35" does not fit --decimal comma' in row.problem


def test_a_decimal_field_follows_the_mark_too(read):
    text, schema = "code;amount\nA;96.000\n", Application.model_json_schema()
    assert "could be 96.000 or 96000" in read(text, schema=schema)[0].problem
    assert read(text, schema=schema, decimal=",")[0].value["amount"] == "96000"
    assert read(text, schema=schema, decimal=".")[0].value["amount"] == "96.000"


@pytest.mark.parametrize(
    ("order", "cell", "day"),
    [
        *[("dmy", "01/02/2024", "2024-02-01"), ("mdy", "01/02/2024", "2024-01-02")],
        *[("mdy", "01.02.2024", "2024-01-02"), ("dmy", "2024-01-02", "2024-01-02")],
        *[("ymd", "2024/1/2", "2024-01-02"), ("mdy", "2 Jan 2024", "2024-01-02")],
        *[("mdy", "13/01/2024", None), ("ymd", "01/02/2024", None)],
    ],
)
def test_a_declared_order_holds_for_every_date(read, order, cell, day):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    (row,) = read(f"day,n\n{cell},1\n", schema=schema, date_order=order)
    if day:
        assert (row.value["day"], row.problem) == (day, None)
    else:
        assert f"does not fit --date-order {order}" in row.problem


def random_table(chance):
    pieces = [*"ab1 é€,;|\t\"'\n=", "word", "0150", ", "]
    header = [f"Column {letter}" for letter in "abcde"[: chance.randint(1, 5)]]
    rows = [
        ["".join(chance.choices(pieces, k=chance.randint(0, 5))) for _ in header]
        for _ in range(chance.randint(0, 8))
    ]
    rows = [row for row in rows if "".join(row).strip()] or [["x"] * len(header)]
    text = io.StringIO()
    # One column has no separator to find, so only its header or quotes can tell text from one.
    quoting = csv.QUOTE_ALL if len(header) == 1 else chance.choice([csv.QUOTE_ALL, 0])
    writer = csv.writer(text, delimiter=chance.choice(",;\t|"), quoting=quoting)
    writer.writerows([header, *rows])
    saved = text.getvalue().replace("\r\n", chance.choice(["\n", "\r\n", "\r"]))
    encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
    if encoding == "utf-16-be":
        saved = f"\ufeff{saved}"
    return saved.encode(encoding), encoding, [dict(zip(header, row, strict=True)) for row in rows]


def test_random_tables_come_back_whole(read):
    for seed in range(500):
        data, encoding, expected = random_table(random.Random(seed))
        assert values(read(data, encoding=encoding)) == expected, (seed, data)
