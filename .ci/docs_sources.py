"""Writes the site's sources and settings to a folder, for Zensical to build.

The manual links to examples and other files outside docs/, which a site cannot reach. So each such
file or folder gets a page under `repository/`, and the links are changed to lead there.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Code is matched too, so that text in it which looks like a link is left alone.
CODE_OR_LINK = re.compile(
    r"^ *(?P<fence>`{3,}).*?^ *(?P=fence)|`[^`\n]+`|\]\((?![a-z]+:)(?P<path>[^)#\s]+)",
    re.MULTILINE | re.DOTALL,
)
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def repository_files() -> set[Path]:
    """Ignored files are left out, so that an example's `.env` or journal is never published."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return {ROOT / name for name in names if (ROOT / name).is_file()}


def text_of(file: Path) -> str | None:
    try:
        return file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        return None


def location(source: Path) -> Path:
    """The path of a file's or a folder's page among the site's sources."""
    if source.is_relative_to(DOCS) and source.is_file():
        return source.relative_to(DOCS)
    # Zensical skips hidden files.
    path = Path("repository", *(re.sub(r"^\.", "dot-", p) for p in source.relative_to(ROOT).parts))
    if source.is_dir():
        return path / "index.md"
    if source.suffix in (".md", ".svg") or text_of(source) is None:
        return path
    return path.with_name(f"{path.name}.md")


def markdown_of(source: Path, known: set[Path]) -> str:
    """A folder shows its README and its files. A file that is not a page is shown as code."""
    title = f"# `{source.relative_to(ROOT)}`\n\n"
    if source.is_dir():
        readme = text_of(source / "README.md") if source / "README.md" in known else title
        if source == ROOT:
            return readme
        names = sorted(each.name for each in known if each.parent == source)
        links = [f"- [`{name}`]({name})\n" for name in names if name != "README.md"]
        return f"{readme}\n## In this folder\n\n{''.join(links)}"
    text = text_of(source)
    if source.suffix == ".md" and (source.is_relative_to(DOCS) or text.startswith("# ")):
        return text
    return f"{title}``````{source.suffix[1:]}\n{text}\n``````\n"


def relink(text: str, source: Path, known: set[Path]) -> tuple[str, set[Path]]:
    """The text with its links changed for the site, and the files and folders that they name."""
    targets = set()

    def replace(found: re.Match[str]) -> str:
        if not found["path"]:
            # In a table's code, a code host needs `\|`, and Python-Markdown would print both.
            in_table = text.startswith("|", text.rfind("\n", 0, found.start()) + 1)
            return found[0].replace(r"\|", "|") if in_table else found[0]
        target = ((source if source.is_dir() else source.parent) / found["path"]).resolve()
        if target not in known:
            sys.exit(f"{source.relative_to(ROOT)}: the link {found['path']} leads to no file")
        target = target.parent if target.name == "README.md" else target
        targets.add(target)
        return "](" + os.path.relpath(location(target), location(source).parent)

    return CODE_OR_LINK.sub(replace, text), targets


def write_sources(folder: Path) -> None:
    files = repository_files()
    known = files | {each for file in files for each in file.parents if each.is_relative_to(ROOT)}
    pending, done = {file for file in files if file.is_relative_to(DOCS)}, set()
    while pending:
        done.add(source := pending.pop())
        page = folder / location(source)
        page.parent.mkdir(parents=True, exist_ok=True)
        if page.suffix != ".md":
            shutil.copy(source, page)
            continue
        text, targets = relink(markdown_of(source, known), source, known)
        page.write_text(text if DOCS in source.parents else NOT_SEARCHED + text, encoding="utf-8")
        pending |= targets - done


def navigation() -> str:
    """As TOML: each section of index.md that has a table, with the link that starts each row."""
    sections = ['{ Home = "index.md" }']
    for section in text_of(DOCS / "index.md").split("\n## ")[1:]:
        if rows := re.findall(r"^\| \[(.+?)\]\(([\w/-]+\.md)\)", section, re.MULTILINE):
            pages = ", ".join(f'{{ {json.dumps(title)} = "{page}" }}' for title, page in rows)
            sections.append(f"{{ {json.dumps(section.splitlines()[0])} = [{pages}] }}")
    return f"nav = [{', '.join(sections)}]\n"


if __name__ == "__main__":
    output = Path(sys.argv[1])
    shutil.rmtree(output / "docs", ignore_errors=True)
    write_sources(output / "docs")
    settings = text_of(ROOT / ".ci/zensical.toml")
    settings = settings.replace("[project]\n", f"[project]\n{navigation()}")
    (output / "zensical.toml").write_text(settings, encoding="utf-8")
