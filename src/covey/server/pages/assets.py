"""The stylesheet and the scripts."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Response

from covey.types.errors import NotFound
from covey.types.values import digest

router = APIRouter()

_TYPES = {".css": "text/css", ".js": "text/javascript"}
_IMMUTABLE = {"cache-control": "private, max-age=31536000, immutable"}


@cache
def _files() -> dict[str, str]:
    found = (Path(__file__).parent / "static").iterdir()
    return {path.name: path.read_text("utf-8") for path in found if path.suffix in _TYPES}


@cache
def version() -> str:
    """A hash of the assets. It is part of their URLs, so browsers can cache them forever."""
    return digest(_files(), 4)


@router.get("/static/{wanted}/{name}")
async def asset(wanted: str, name: str) -> Response:
    if name not in _files():
        raise NotFound(f'unknown file "{name}"')
    headers = _IMMUTABLE if wanted == version() else {}
    return Response(_files()[name], headers=headers, media_type=_TYPES[Path(name).suffix])
