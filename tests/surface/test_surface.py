from difflib import unified_diff

import pytest

from tests.surface import FILES, today


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_nothing_public_has_changed_unnoticed(file):
    pinned, now = file.read_text(encoding="utf-8").splitlines(), today(file).splitlines()

    if changes := "\n".join(unified_diff(pinned, now, file.name, "now", lineterm="")):
        advice = "If nobody's script can break by this, run: uv run python -m tests.surface"
        pytest.fail(f"{changes}\n{advice}", pytrace=False)
