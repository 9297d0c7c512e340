"""Mistakes in a command's arguments, which need no process of their own."""

import json
import logging
import signal
import sys

import pytest

from covey.cli.app import execute
from covey.system.signals import STOP_SIGNALS


@pytest.fixture
def usage_error(tmp_path, monkeypatch, capsys):
    """Calls the command in this process, and gives the message with which it exits 2."""
    logger = logging.getLogger("covey")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def message(words):
        monkeypatch.setattr(sys, "argv", ["covey", "-C", str(tmp_path), *words.split(), "--json"])
        assert execute() == 2
        printed = capsys.readouterr()
        assert "Traceback" not in printed.err
        outcome = json.loads(printed.out)
        assert (outcome["run"], outcome["status"]) == (None, None)
        assert outcome["error"]["kind"] == "usage"
        return outcome["error"]["message"]

    yield message
    for number, handler in handlers.items():
        signal.signal(number, handler)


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
