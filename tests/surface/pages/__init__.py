"""The generated parts of the reference pages. Text outside the markers is written by hand."""

import re

from tests.surface.pages import cli, python, yaml

GENERATORS = {"cli": cli.Page, "python": python.Page, "yaml": yaml.Page}
_PART = re.compile(r"(<!-- generated: (\w+)(.*?) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def regenerated(name, text):
    """`<!-- generated: METHOD ARGUMENT... -->` is followed by what that method of a page yields."""
    page = GENERATORS[name]()

    def fill(part):
        blocks = getattr(page, part[2])(*part[3].split())
        return part[1] + "".join(f"\n{block}\n" for block in blocks if block) + "\n"

    return _PART.sub(fill, text)
