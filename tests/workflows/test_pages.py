"""The examples on the pages about workflows."""

import re

import pytest

import covey
from covey.testing import ScriptedModel
from tests.support import ROOT, write_files

PAGES = ["workflows", "conditions", "fallbacks", "supervisor"]


def blocks(language):
    return [
        pytest.param(block, id=f"{page}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_the_python_runs(code):
    exec(code, {"__name__": "page"})


@pytest.mark.parametrize("yaml", blocks("yaml"))
async def test_the_yaml_passes_the_checks_before_a_run(tmp_path, yaml):
    names = """intake credit income risk fraud decision_maker researcher writer critic reviewer
    deployer senior manager credit_lead income_lead bureau history payslips"""
    write_files(tmp_path, {"workflows/page.yaml": yaml})
    workflow = re.search(r"orchestration:\n +(\w+):", yaml)[1]

    async with covey.Runtime.load(tmp_path, journal=":memory:", model=ScriptedModel()) as runtime:
        for name in names.split():
            runtime.add(covey.agent(lambda: {"score": 1}, name=name))
        await runtime.run(workflow, input={"amount": 1000})  # A mistake raises `ConfigError`.
