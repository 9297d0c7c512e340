import re

UNDOCUMENTED = "(Undocumented.)"


def table(header, rows):
    """A column without any text is left out."""
    rows = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [f"| {' | '.join(row[index] for index in used)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(used) + "|", *lines[1:]]) if rows else ""


def names(words):
    return ", ".join(f"`{word}`" for word in words)


def link(text, heading):
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"
