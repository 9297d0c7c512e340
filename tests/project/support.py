"""Files as people write them."""

from pathlib import Path

_THEIRS = Path(__file__).parent / "theirs"
THEIRS = {f"agents/{path.name}": path.read_bytes() for path in sorted(_THEIRS.glob("agents/*"))}
THEIR_SERVERS = {".mcp.json": (_THEIRS / "mcp-with-comments.json").read_bytes()}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")


def agent(*lines, body="Work."):
    return "\n".join(["---", *lines, "---", body]).encode()


def saved_somehow(text, chance):
    return text.replace("\n", chance.choice(["\n", "\r\n", "\r"])).encode(chance.choice(ENCODINGS))
