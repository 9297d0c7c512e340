import contextlib
import json
import random

import pytest

from covey import Task
from covey.workflows.expression import ConditionError, Expression, render
from covey.workflows.namespace import Namespace

INPUT = {"n": 7, "s": "no", "tags": ["a", "b"], "d": {"items": 1, "a-b": None}}


def value(text):
    return Expression.parse(text).value(Namespace(Task(input=INPUT), {"credit": {"score": 700}}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("600 < credit.score <= 700", True),
        ("(n + 1) * 2 - 4 / 2 + n // 2 + n % 2 + -1", 17),
        ("n > 9 or not n == 8 and true", True),
        ("'a' in tags and 'c' not in tags and n in [1, 7]", True),
        ("d.items", 1),
        ("'9.50' < '10.00' and '-2' < '-1' and '2024-03-15' < '2024-10-01'", True),
        ("s != 7 and s not in [7] and '7' in ['7', 7]", True),
        ("d['a-b'] == null", True),
        ("tags[-1]", "b"),
        ("'x' in d and d.x > 1", False),
        ("'credit' in steps", True),
        ("application.n\n  == input.n", True),
    ],
)
def test_what_an_expression_gives(text, expected):
    assert value(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("n ** 2", "[x for x in tags]", "len(tags)", "lambda: 1", "(x := 1)", "f'{n}'", "n << 2"),
        *("tags[1:]", "n if n else n", "b'x'", "1j", "1e999", "n = 1", "n) or (n", "", "n is None"),
        *(r"'\ud800'", "n" + ".n" * 900, "-" * 1500 + "n", "n" * 2001),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_refused_before_it_is_evaluated(text):
    with pytest.raises(ValueError, match=r"cannot use|not a valid|over the limit"):
        Expression.parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("credit.scor > 1", 'credit.scor is missing: unknown field "scor". Did you mean "score"'),
        ("credt", 'unknown name "credt". Did you mean "credit"'),
        ("s.upper", 's.upper is missing, since s is "no"'),
        ("d.__class__", 'unknown field "__class__"'),
        ("tags[2]", r"tags\[2\] is missing"),
        ("s > 1", 'cannot compare "no" with 1'),
        ("'0.00' == 0", 'cannot compare "0.00" with 0'),
        ("n != '7'", 'cannot compare "7" with 7'),
        ("'7' in [1, 7]", 'cannot compare "7" with 1'),
        ("'true' == true", 'cannot compare "true" with true'),
        ("s * 99", "arithmetic needs numbers"),
        ("not s", '"no" is text, not true or false'),
        ("n / 0", "division by zero"),
        ("1e300 * 1e300", "too large"),
    ],
)
def test_a_mistake_is_an_error_that_names_it_and_never_false(text, message):
    with pytest.raises(ConditionError, match=message):
        value(text)


def test_a_bare_name_is_a_condition_then_a_step_then_the_input_then_the_initial_result():
    named = {"a": Expression.parse("'condition'")}
    task = Task(input=dict.fromkeys("abc", "input"))
    steps, initial = dict.fromkeys("ab", "step"), dict.fromkeys("abcd", "initial")
    scope = Namespace(task, steps, conditions=named, fallbacks=[initial])

    assert render("${[a, b, c, d]}", scope) == ["condition", "step", "input", "initial"]


def test_any_text_gives_json_or_a_clean_error_and_nothing_is_executed(tmp_path):
    draw = random.Random(1)
    atoms = [*INPUT, "credit", "steps", "true", "null", "0", "-1", "1e307", "9" * 300, "'a'", "[]"]
    atoms += ["open('touched', 'w')", "__import__('os').mkdir('touched')", r"'\udc00'", "...", "é"]
    shapes = ["({})", "[{}, {}]", "{}[{}]", "not {}", "-{}", "{}.score", "{}.__class__", "{}()"]
    shapes += [f"{{}} {op} {{}}" for op in "+ - * / // % ** < >= == != in and or".split()]  # noqa: SIM905

    def text(depth):
        if depth == 0:
            return draw.choice(atoms)
        return draw.choice(shapes).format(text(depth - 1), text(draw.randrange(depth)))

    values = 0
    for _ in range(10_000):
        written = text(draw.randrange(4))
        if draw.random() < 0.3:
            cut = draw.randrange(len(written))
            written = written[:cut] + draw.choice("\0\n\\'\"#(){}$;:\ud800 ") + written[cut:]
        try:
            list(Expression.parse(written).paths())
        except ValueError as error:
            assert type(error) is ValueError  # noqa: PT017
            continue
        with contextlib.suppress(ConditionError):
            json.dumps(value(written), allow_nan=False, ensure_ascii=False).encode()
            values += 1

    assert values > 1000
    assert list(tmp_path.iterdir()) == []
