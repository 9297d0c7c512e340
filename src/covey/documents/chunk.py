"""What every reader returns and raises, and the limits that the readers share."""

from dataclasses import dataclass

MAX_FILE_BYTES = 50_000_000
MAX_TEXT_LENGTH = 10_000_000
MAX_HEADING_LENGTH = 500
"""A longer heading is read as text, since a heading is repeated in each of its passages."""

SPLIT_THE_FILE = "Split it into smaller files."
INSTALL_THE_EXTRA = "Install it: pip install 'covey[documents]'"


@dataclass(frozen=True, slots=True)
class Chunk:
    text: str
    heading: str = ""
    """The path of headings, joined with " > ". `text` has a heading only if nothing is below it."""
    page: int | None = None
    """In a PDF, from 1."""
    lines: tuple[int, int] | None = None
    """In a text file other than HTML, the first and the last line, from 1."""


class Unreadable(Exception):
    """The message gives the cause and what to do, without the file's name."""


def check_length(characters: int) -> None:
    if characters > MAX_TEXT_LENGTH:
        raise Unreadable(f"the text has over {MAX_TEXT_LENGTH:,} characters. {SPLIT_THE_FILE}")


class HeadingPath:
    """The headings above the current place in a document."""

    def __init__(self) -> None:
        self._titles: dict[int, str] = {}

    def enter(self, level: int, title: str) -> None:
        self._titles = {above: each for above, each in self._titles.items() if above < level}
        # A document's title is often given again as its first heading.
        title = " ".join(title.split())
        if title and title != next(reversed(self._titles.values()), None):
            self._titles[level] = title

    def ended_by(self, level: int) -> str:
        """The latest title, unless a heading of this level would be below it."""
        latest = max(self._titles, default=-1)
        return self._titles[latest] if latest >= level else ""

    def __str__(self) -> str:
        return " > ".join(self._titles.values())
