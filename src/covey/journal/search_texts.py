"""The part of each run's task that a search reads, where the run's title does not hold it all."""

from covey.journal.connection import Db
from covey.types.secrets import Secrets
from covey.types.values import Json, as_text

MAX_LENGTH = 20_000
"""The limit for the prompt, for the input and for the names of the files, each by itself."""
OF_THIS_RUN = "(SELECT content FROM search_texts WHERE run = number)"
"""SQL for the cell of a row of `runs`, which is NULL if the run has no such text."""


def text_of(task: Json, secrets: Secrets, *, is_child: bool) -> str:
    given = task.get("input")
    # A batch's rows share one prompt, which must not be stored again for each row.
    prompt = "" if is_child and given is not None else task.get("prompt", "")
    files = " ".join(each["name"] for each in task.get("files", ()))
    parts = filter(None, [prompt, "" if given is None else as_text(given), files])
    # Masked first: half a secret would not match.
    return " ".join(secrets.redact(each)[:MAX_LENGTH] for each in parts)


def add(db: Db, number: int, text: str, title: str) -> None:
    if text not in title:
        cell = db.keyring.seal(text, str(number))
        db.execute("INSERT INTO search_texts VALUES (?, ?)", (number, cell))


def replace(db: Db, number: int, text: str, title: str) -> None:
    db.execute("DELETE FROM search_texts WHERE run = ?", (number,))
    add(db, number, text, title)
