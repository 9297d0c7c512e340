"""docs/cli.md, from the commands' help."""

import inspect
import textwrap

import click

from covey.cli import options
from tests.surface.cli import commands
from tests.surface.pages.markdown import UNDOCUMENTED, link, table

# Flags that many commands take are listed once, under these headings.
SHARED = {
    "Task flags": options.run_options,
    "Run flags": options.limit_options,
    "Filters": options.run_filters,
}
HEADER = ("Flag", "Meaning")


class Page:
    def __init__(self):
        self._shared = {
            heading: _flags(click.command()(decorate(lambda: None)))
            for heading, decorate in SHARED.items()
        }

    def flags(self, *words):
        heading = " ".join(words)
        others = {name: rows for name, rows in self._shared.items() if name != heading}
        yield from _flag_blocks(self._shared[heading], others)

    def commands(self):
        for path, command in commands():
            usage = " ".join([path, *command.collect_usage_pieces(click.Context(command))])
            yield f"### {path}"
            yield f"`{usage}`"
            for paragraph in inspect.cleandoc(command.help or UNDOCUMENTED).split("\n\n"):
                preformatted = paragraph.startswith("\b")
                yield f"```text{paragraph[1:]}\n```" if preformatted else paragraph
            examples = textwrap.dedent(command.epilog.partition(":\n")[2])
            yield f"```sh\n{examples}\n```"
            yield from _flag_blocks(_flags(command), self._shared)


def _flag_blocks(rows, shared):
    taken = []
    for heading, group in shared.items():
        if set(group) <= set(rows):
            rows = [row for row in rows if row not in group]
            taken.append(f"the {link(heading.lower(), heading)}")
    if json := [row for row in rows if row[0] == "`--json`"]:
        rows = [row for row in rows if row not in json]
        taken.append(link("`--json`", "JSON"))
    yield table(HEADER, rows)
    yield taken and f"{'Also takes' if rows else 'Takes'} {' and '.join(taken)}."


def _flags(command):
    context = click.Context(command)
    return [
        (
            f"`{each.get_help_record(context)[0]}`",
            (each.help or UNDOCUMENTED)
            + " Repeatable." * each.multiple
            + " Required." * each.required,
        )
        for each in command.params
        if isinstance(each, click.Option)
    ]
