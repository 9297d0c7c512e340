"""Finds the programs that covey itself runs outside the sandbox."""

import os
import shutil

# Not the user's PATH, which may lead into the workspace. On Windows, no command can write there.
_FOLDERS = f"{os.defpath}:/usr/local/bin:/opt/homebrew/bin:/run/current-system/sw/bin"


def find_git() -> str | None:
    return shutil.which("git", path=_FOLDERS if os.name == "posix" else None)
