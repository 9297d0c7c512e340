import pytest

from tests.support.checks import check_project


@pytest.mark.parametrize("name", ["quickstart", "research", "coding-team", "werewolf", "tender"])
async def test_a_fresh_copy_has_no_mistakes(example, monkeypatch, name):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "never-sent")

    assert await check_project(example(name)) == []
