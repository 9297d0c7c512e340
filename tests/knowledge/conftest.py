import pytest

from tests.support import write_files

HANDBOOK = {
    "handbook/leave.md": (
        "# Leave\n\nEveryone gets 25 days of paid holiday a year.\n\n"
        "## Parents\n\nNew parents get sixteen weeks off, on full pay.\n\n"
        "## Illness\n\nTell your manager before ten o'clock if you are sick.\n"
    ),
    "handbook/expenses.txt": "Receipts for travelling are refunded within two weeks.",
    "handbook/hr/salaries.md": "# Salaries\n\nThe director earns ninety thousand.",
}


@pytest.fixture
def project(tmp_path):
    write_files(tmp_path / "project", HANDBOOK)
    return tmp_path / "project"


@pytest.fixture
def office(runtime, project):
    def make(*agents, handbook=(), **settings):
        knowledge = {"handbook": {"paths": ["handbook/**"], **dict(handbook)}}
        return runtime(*agents, folder=project, knowledge=knowledge, **settings)

    return make
