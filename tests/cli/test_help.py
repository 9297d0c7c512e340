import re
import shlex

import click
import pytest
from click.testing import CliRunner

from covey.cli.app import covey
from covey.project.examples import examples
from tests.support import ROOT
from tests.surface.cli import commands

COMMANDS = dict(commands())


def parse(line):
    """Raises for a command that covey would not accept. Nothing is run."""
    words = shlex.split(line, comments=True)
    words = words[words.index("covey") + 1 :]
    words = words[: next((n for n, w in enumerate(words) if w in ("|", ">", "&")), None)]
    command, path = covey, ["covey"]
    while isinstance(command, click.Group):
        _, rest, _ = command.make_parser(click.Context(command)).parse_args(words)
        if not rest:
            return " ".join(path)
        command, words, path = command.commands[rest[0]], rest[1:], [*path, rest[0]]
    assert not command.make_context(path[-1], words).args, line
    return " ".join(path)


@pytest.mark.parametrize("path", COMMANDS)
def test_every_help_has_examples_of_its_own_command_which_parse(path):
    help = COMMANDS[path].get_help(click.Context(COMMANDS[path]))

    lines = re.split(r"\n *Examples?:\n", help)[1].splitlines()

    assert lines
    assert all(parse(line).startswith(path) for line in lines)


def test_the_manuals_commands_parse():
    for page in [
        ROOT / "README.md",
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("examples/*/README.md"),
    ]:
        for block in re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.M | re.S):
            block = block.replace("\\\n", " ")
            for line in re.findall(r"^(?:\$ |uv run |.* \| )?covey .*", block, re.M):
                parse(line)


def test_inits_help_lists_the_examples():
    help = CliRunner().invoke(covey, ["init", "--help"]).stdout

    assert sorted(re.findall(r"^  ([a-z][\w-]+)  ", help, re.M)) == sorted(examples())
