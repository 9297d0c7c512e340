"""Journals of format 3 must open, whole, and go on, in every later release."""

import shutil

import pytest

from tests.journal import format_3
from tests.support.bank import Bank


@pytest.mark.parametrize(
    ("run", "result", "payments"),
    [
        ("timed", "paid", 1),
        ("fork", "Pay.", 1),
        ("redone", "Pay.", 1),
        ("secret", format_3.SECRET, 0),
    ],
)
async def test_a_waiting_run_goes_on(tmp_path, run, result, payments):
    journal, bank = shutil.copy(format_3.HERE / "format-3.db", tmp_path), Bank()
    shutil.copy(format_3.HERE / "format-3.db-key", tmp_path)

    async with format_3.make_runtime(bank, journal=journal) as runtime:
        outcome = await runtime.resume(run)
        assert (outcome.status, bank.paid) == ("waiting", [])
        while outcome.status == "waiting":
            outcome = await runtime.approve(outcome.approvals[-1].id)

        assert (outcome.result, len(bank.paid)) == (result, payments)
        assert (await runtime.verify(run)).problem is None
