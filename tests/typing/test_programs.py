"""What mypy and pyright make of programs that use covey."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.execution.context import CallOptions, StepOptions
from covey.project.settings import Settings
from covey.runtime.options import LoadOptions

PROGRAMS = Path(__file__).with_name("programs")
CHECKERS = {
    "mypy": [sys.executable, "-m", "mypy", "--strict"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.types
@pytest.mark.parametrize("checker", CHECKERS)
def test_a_checker_reports_the_mistakes_and_nothing_else(checker, tmp_path):
    shutil.copytree(PROGRAMS, tmp_path, dirs_exist_ok=True)
    lines = (PROGRAMS / "mistakes.py").read_text().splitlines()
    wrong = {("mistakes", n) for n, line in enumerate(lines, 1) if line.endswith("# wrong")}

    command = [*CHECKERS[checker], "typed.py", "mistakes.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout

    reported = re.findall(r"(\w+)\.py:(\d+)[:\d]*(?: -)? error", output)
    assert {(file, int(line)) for file, line in reported} == wrong, output


def test_every_key_of_the_settings_is_a_typed_keyword():
    assert Settings.model_fields.keys() <= LoadOptions.__annotations__.keys()


@pytest.mark.parametrize(
    ("method", "options"), [(covey.Context.call, CallOptions), (covey.Context.step, StepOptions)]
)
def test_overloads_take_the_keywords_that_the_method_takes(method, options):
    parameters = inspect.signature(method).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords == options.__annotations__.keys()
