import re
import subprocess
import sys
import tomllib

import pytest

import covey
from covey.project.settings import Settings
from covey.project.source import parse_yaml
from covey.project.workflows import WorkflowFile
from covey.testing import ScriptedModel, call
from tests.support import ROOT, write_files
from tests.surface import http

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("examples/*/README.md"))]
# These need a provider's key or a framework, or are run by other tests.
NOT_SCRIPTS = ("models.md", "testing.md", "adapters.md", "adapters/*", "guides/*")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def is_script(page):
    return blocks(page, "python") and not any(page.match(f"docs/{each}") for each in NOT_SCRIPTS)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def files_in(text):
    return dict(re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if is_script(page)], ids=name_of)
def test_the_manuals_python_runs(page, tmp_path):
    names = [f"block_{number}.py" for number, _ in enumerate(blocks(page, "python"))]
    write_files(tmp_path, dict(zip(names, blocks(page, "python"), strict=True)))
    script = f"import runpy\nfor name in {names}: runpy.run_path(name, run_name='__main__')"

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


async def test_the_readmes_three_files_make_a_team(tmp_path):
    write_files(tmp_path, files_in(PAGES[0].read_text()))
    script = [call("refund", order="7", cents=1200), lambda request: request.messages[-1].text]

    async with covey.Runtime.load(tmp_path, model=ScriptedModel(script, output_usd=1)) as runtime:
        waiting = await runtime.run("clerk", "Order 7 came broken")
        outcome = await runtime.approve(waiting.approvals[0].id)

    assert outcome.result == "refunded 1200 cents of order 7"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=name_of)
def test_the_manuals_yaml_is_valid(page):
    for block in blocks(page, "yaml"):
        filled = block.replace("<base64>", covey.aps.key_pair().public)
        value = parse_yaml(filled, page.name).value or {}
        if "orchestration" in value:
            WorkflowFile.model_validate(value)
        else:  # A block may show `engine` without the journal that it needs.
            Settings.model_validate({"journal": "postgresql://db/covey"} | value)


def test_every_page_starts_one_row_of_the_index():
    """Those rows are the site's navigation too."""
    index = ROOT / "docs/index.md"
    rows = re.findall(r"^\| \[.+?\]\(([\w/-]+\.md)\)", index.read_text(), re.MULTILINE)

    assert sorted([index, *(index.parent / row for row in rows)]) == MANUAL


def test_every_extra_and_route_is_in_its_reference():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    routes = re.findall(r"^[A-Z]+ /api/v1\S*(/[a-z]+)$", "\n".join(http.lines()), re.MULTILINE)
    wanted = {
        "install.md": [f"`{extra}`" for extra in extras],
        "api.md": routes,
    }

    for page, names in wanted.items():
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if name not in text] == [], page


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            text = target.read_text() if anchor and target.is_file() else ""
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{name_of(page)}: {link}")

    assert broken == []


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs/python.md").read_text()

    assert [name for name in covey.__all__ if not re.search(rf"[`.]{name}\b", reference)] == []
    assert all(getattr(covey, name) for name in covey.__all__)
