import math
import random
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer

from covey.types.values import InexactJson, decode_exact, digest, plain


class Box(BaseModel):
    content: object = None
    ratio: float = 0
    hidden: SecretStr | None = Field(None, exclude=True)


@dataclass
class Crate:
    content: object


LOSSY = [
    ({1: 100, "1": 200}, 'the key "1" appears twice'),
    ({True: 1, "true": 2}, 'the key "true" appears twice'),
    (math.inf, "inf is not a finite number"),
    (math.nan, "nan is not a finite number"),
    (Decimal("-Infinity"), "-Infinity is not a finite number"),
    (SecretStr("hunter2"), "SecretStr would become asterisks"),
    (Box(ratio=math.inf), "ratio: inf is not"),
    (object(), "not JSON serializable|Unable to serialize"),
]
WRAPPERS = [lambda v: v, lambda v: [{"a": (v,)}], lambda v: Box(content=v), Crate]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(("value", "problem"), LOSSY)
def test_a_value_whose_json_would_lose_something_is_refused(wrap, value, problem):
    with pytest.raises(TypeError, match=problem):
        plain(wrap(value))


def test_an_iterator_is_checked_too():
    assert plain(iter([1.5])) == [1.5]
    with pytest.raises(TypeError, match="1: inf is not"):
        plain(iter([1.5, math.inf]))


def test_a_value_that_only_converts_is_taken():
    class Limit(BaseModel):
        most: float

        @field_serializer("most")
        def unlimited_as_null(self, most):
            return None if most == math.inf else most

    value = {1: (None, "NaN"), 2: Box(hidden=SecretStr("x")), 3: Limit(most=math.inf)}
    box = {"content": None, "ratio": 0.0}
    assert plain(value) == {"1": [None, "NaN"], "2": box, "3": {"most": None}}


def test_every_number_is_read_with_all_its_digits():
    chance = random.Random(1)
    for _ in range(2000):
        whole, fraction = (chance.randrange(10 ** chance.randint(1, 22)) for _ in range(2))
        written = f"{whole}.{chance.choice([0, fraction])}{chance.choice(['', '', 'e3', 'e-9'])}"
        assert Decimal(str(plain(decode_exact(written)))) == Decimal(written)


def test_numbers_that_a_float_holds_stay_floats_with_the_same_digest():
    written = "[0.1, 1.50, 1e3, 6.02e23, 0.30000000000000004, -0.0]"
    assert digest(decode_exact(written)) == digest([0.1, 1.5, 1000.0, 6.02e23, 0.1 + 0.2, -0.0])


@pytest.mark.parametrize("text", ['{"a": 1, "\\u0061": 1}', "[-1e999]", "1e-99999999999999999999"])
def test_json_with_no_single_finite_meaning_is_refused(text):
    with pytest.raises(InexactJson):
        decode_exact(text)
