from decimal import Decimal

import pytest

from covey.project.source import parse_json, parse_yaml
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.rows import read_rows
from covey.runtime.evaluation.cases import read_cases
from covey.types.errors import ConfigError
from covey.types.values import decode_exact

ECHO = """
    import covey

    @covey.agent
    def echo(task):
        return task.input
"""


def data(text):
    return parse_yaml(text, "in.yaml", is_data=True).value


@pytest.mark.parametrize("written", ["01234", "089", "007", "00", "01.02", "0123e4", "01_000"])
def test_a_leading_zero_makes_text(written):
    assert data(f"a: [{written}]") == parse_yaml(f"a: [{written}]", "f").value == {"a": [written]}


@pytest.mark.parametrize("written", ["0", "-12", "0.5", ".5", "19.90", "1.5e3", "1e-07", "9" * 30])
def test_a_plain_number_stays_a_number(written):
    assert data(f"a: {written}") == {"a": int(written) if written.isdigit() else float(written)}


@pytest.mark.parametrize(
    "written", ["1_000", "0x10", "0o17", "0b11", "1e3", "12E34", "+4930123", "-012", "1_0.5", "3."]
)
def test_another_spelling_of_a_number_is_refused_in_data(written):
    with pytest.raises(ConfigError) as caught:
        data(f"a: 1\nb:\n  - {written}\n")
    assert str(caught.value).startswith(f"in.yaml:3: {written} could be a number or text. Write")
    assert data(f'b: "{written}"') == {"b": written}


def test_a_setting_may_group_its_digits():
    assert parse_yaml("budget: {tokens: 1_000}", "f").value == {"budget": {"tokens": 1000}}


def test_an_alias_does_not_bring_such_a_number_into_data():
    with pytest.raises(ConfigError, match="f:1: 0x10 could be"):
        parse_yaml("timeout: &n 0x10\ninput: {a: *n}", "f")


def test_keys_stay_as_they_are_written():
    keys = ["1", "1.0", "01", "0x1", "true", "null", "3.10"]
    assert list(data("".join(f"{key}: x\n" for key in keys))) == keys


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('1: a\n"1": b', ':2: not valid YAML: duplicate key "1". Remove one.'),
        ("<<: {a: 1}\nb: 1\nb: 2", ':3: not valid YAML: duplicate key "b". Remove one.'),
        ("a: 1\nb: .nan", ":2: not valid YAML: a number must be finite."),
        ("a: 1\nb: -.inf", ":2: not valid YAML: a number must be finite."),
        ("a: 1\n[b, c]: 2", ":2: a key should be text."),
    ],
)
def test_what_json_cannot_hold_is_refused(text, message):
    with pytest.raises(ConfigError) as caught:
        data(text)
    assert str(caught.value).startswith(f"in.yaml{message}")


def test_a_key_may_replace_a_merged_one():
    assert data("<<: {a: 1, b: 1}\nb: 2") == {"a": 1, "b": 2}


@pytest.mark.parametrize("text", ["01234", "1_000", "0x10", "NaN", "-Infinity", '{"a": 1, "a": 2}'])
def test_json_refuses_the_same(text):
    with pytest.raises(ConfigError, match=r"^in\.json:2: not valid JSON"):
        parse_json(f"[\n{text}]", "in.json")


@pytest.mark.parametrize("name", ["rows.yaml", "rows.json", "rows.jsonl"])
@pytest.mark.parametrize("number", ["99999999999999.99", "1.0e-400", "9007199254740993.0", "0.1"])
def test_every_reader_keeps_the_digits_that_a_float_would_lose(tmp_path, name, number):
    (tmp_path / name).write_text(number if name.endswith("jsonl") else f"[{number}]")
    (row,) = read_rows(tmp_path / name, name, max_bytes=1000)
    assert Decimal(str(row.value)) == Decimal(number)
    assert row.value == decode_exact(number)


def test_rows_and_cases(tmp_path):
    path = tmp_path / "list.yaml"
    path.write_text("- {id: 007, expected: 01234}\n")
    (case,) = read_cases(path, schema=None, max_bytes=1000, format=FileFormat())
    assert (case.id, case.expected) == ("007", "01234")
    path.write_text("- {commit: abc}\n- {commit: 12e34}\n")
    with pytest.raises(ConfigError, match=r"list\.yaml:2: 12e34 could be"):
        list(read_rows(path, path.name, max_bytes=1000))


async def test_the_literal_input_of_a_step(load, refusal):
    def files(value):
        step = f"      - agent: echo\n        input: {{postcode: {value}}}\n"
        workflow = f"orchestration:\n  w:\n    agents:\n{step}"
        return {"agents/echo.py": ECHO, "workflows/w.yaml": workflow}

    assert (await load(files("01234")).run("w")).result == {"postcode": "01234"}
    assert "workflows/w.yaml:5: 0x10 could be" in await refusal(files("0x10"), "w")


@pytest.mark.parametrize("name", ["input", "default", "enum", "const", "properties"])
def test_a_property_may_be_named_like_a_keyword(name):
    schema = "input_schema: {properties: {%s: {%s: 1_000}}}"

    found = parse_yaml(schema % (name, "maximum"), "f").value
    assert found["input_schema"]["properties"] == {name: {"maximum": 1000}}
    with pytest.raises(ConfigError, match="could be a number or text"):
        parse_yaml(schema % (name, "default"), "f")


def test_the_default_route_holds_settings():
    found = parse_yaml("routing_rules: []\ndefault: [{agent: a, timeout: 1_000}]", "f").value
    assert found["default"][0]["timeout"] == 1000
