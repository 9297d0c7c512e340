import pytest

import covey
from covey.execution.middleware import perform

LIMIT = 256 * 1024 * 1024
MARK = "\n[cut here: over the limit of 256 MB for a tool's result]"


@pytest.fixture
def ends_of(runtime):
    """How a tool's result starts and ends. A hook keeps the rest out of the journal."""

    async def ends(make):
        async def measure(call, proceed):
            result = await proceed(call)
            return [result[:8], result[-60:], len(result)] if call.action == "tool" else result

        made = runtime(tools=[covey.tool(make)], middleware=[measure])
        return (await made.call_tool(make.__name__, {})).result

    return ends


async def test_text_is_counted_in_bytes_and_cut_between_characters(ends_of, monkeypatch):
    monkeypatch.setattr(perform, "MAX_RESULT", 100)  # At full size, this takes many seconds.

    def euros():
        return "€" * 34

    _, end, length = await ends_of(euros)

    assert end.endswith(f"€{MARK}")
    assert length == 33 + len(MARK)


@pytest.mark.slow
async def test_any_other_result_is_cut_as_its_json(ends_of):
    def rows():
        return {"a": ["x" * (LIMIT // 256)] * 256}

    start, end, length = await ends_of(rows)

    assert (start, end.endswith(MARK), length) == ('{"a":["x', True, LIMIT + len(MARK))
