"""The examples that `covey init` copies."""

import shutil
from pathlib import Path

from covey.types.errors import ConfigError, unknown

_PACKAGE = Path(__file__).parent.parent
_IGNORED = {"__pycache__", ".covey", ".env", ".venv", ".pytest_cache"}


def examples() -> dict[str, Path]:
    # The examples are inside the package in a wheel, and beside `src` in a checkout.
    packaged = _PACKAGE / "examples"
    folder = packaged if packaged.is_dir() else _PACKAGE.parents[1] / "examples"
    return {each.name: each for each in folder.iterdir() if (each / "README.md").is_file()}


def copy_example(name: str, folder: Path) -> list[str]:
    """Copy all of an example, or nothing. Returns the files that were written."""
    if (example := examples().get(name)) is None:
        raise ConfigError(unknown("example", name, examples()))
    paths = (path for path in sorted(example.rglob("*")) if path.is_file())
    files = [path.relative_to(example) for path in paths]
    files = [file for file in files if not _IGNORED & set(file.parts)]
    if taken := [file.as_posix() for file in files if (folder / file).exists()]:
        raise ConfigError(
            f"{', '.join(taken)} would be overwritten, so nothing was written. "
            f"Use a new folder: covey -C NEW init {name}"
        )
    try:
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(example / file, folder / file)
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot write here: {error.strerror}") from None
    return [file.as_posix() for file in files]
