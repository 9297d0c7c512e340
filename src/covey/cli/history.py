"""The lines that were typed in a project's chats, for the Up key and Ctrl-R."""

import logging
from pathlib import Path

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from covey.cli.stdin import HISTORY_FILE
from covey.journal.keyring import KEY_VARIABLE
from covey.journal.sqlite.files import make_private_folder
from covey.runtime.config import RuntimeConfig
from covey.types.secrets import Secrets

logger = logging.getLogger("covey")

MAX_ENTRIES = 1000


def history_for(config: RuntimeConfig, user: str | None) -> History:
    """The file must not hold what the journal encrypts or never stores, or what `forget` erases."""
    is_encrypted = config.settings.encrypt or config.env.get(KEY_VARIABLE)
    if is_encrypted or config.settings.journal == ":memory:" or user is not None:
        return InMemoryHistory()
    return _ProjectHistory(config.folder / HISTORY_FILE, config.secrets)


class _ProjectHistory(FileHistory):
    def __init__(self, file: Path, secrets: Secrets) -> None:
        super().__init__(file)
        self._file, self._secrets, self._has_failed = file, secrets, False

    def load_history_strings(self) -> list[str]:
        """Newest first. This also erases old entries, and those with a secret that is known now."""
        try:
            found = [*super().load_history_strings()]
            kept = [each for each in found if not self._secrets.found_in(each)]
            if len(kept) < len(found) or len(kept) > 2 * MAX_ENTRIES:
                self._file.unlink(missing_ok=True)
                for each in reversed(kept[:MAX_ENTRIES]):
                    self.store_string(each)
            return kept[:MAX_ENTRIES]
        except OSError as error:
            self._give_up(error)
            return []

    def store_string(self, string: str) -> None:
        if self._has_failed or self._secrets.found_in(string):
            return
        try:
            if not self._file.exists():
                make_private_folder(self._file.parent)
                self._file.touch(0o600)
            super().store_string(string)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._has_failed = True
        logger.warning("%s: %s. This chat's lines are not saved.", HISTORY_FILE, error.strerror)
