from difflib import unified_diff

import pytest

from tests.support import ROOT
from tests.surface import FILES, today
from tests.surface.pages.markdown import UNDOCUMENTED


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_the_generated_file_is_current(file):
    pinned, now = file.read_text(encoding="utf-8").splitlines(), today(file).splitlines()

    if changes := "\n".join(unified_diff(pinned, now, file.name, "now", lineterm="")):
        advice = "If nobody's script can break by this, run: uv run python -m tests.surface"
        pytest.fail(f"{changes}\n{advice}", pytrace=False)


@pytest.mark.parametrize("page", ["cli.md", "python.md", "yaml.md"])
def test_everything_in_the_reference_has_a_docstring_or_a_help_text(page):
    lines = (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines()

    assert [(number, line) for number, line in enumerate(lines, 1) if UNDOCUMENTED in line] == []
