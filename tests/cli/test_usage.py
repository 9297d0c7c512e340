"""Mistakes in a command's arguments, which need no process of their own."""

import json

import pytest


@pytest.fixture
def usage_error(tmp_path, cli):
    """Gives the message with which the command exits 2."""

    def message(words):
        outcome = json.loads(cli("-C", tmp_path, *words.split(), "--json", code=2).out)
        assert (outcome["run"], outcome["status"]) == (None, None)
        assert outcome["error"]["kind"] == "usage"
        return outcome["error"]["message"]

    return message


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "Missing argument 'NAME'"),
        ("resum", 'Did you mean "resume"?'),
        ("clerk", "covey run NAME"),
        ("run echo --budget-usd lots", "such as 2 or 0.50"),
        ("--budget-usd 1 run echo", "put --budget-usd after the command"),
        ("approve a1 --no-resume --budget-usd 1", "to covey resume"),
    ],
)
def test_a_mistake_exits_2_and_is_json_too(usage_error, words, message):
    assert message in usage_error(words)


def test_a_prompt_without_quotes(usage_error, tmp_path):
    message = usage_error("run clerk Order 7 broke")

    assert message.endswith(f"needs quotes: covey -C {tmp_path} run clerk 'Order 7 broke'")
