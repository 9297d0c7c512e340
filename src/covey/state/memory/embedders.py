"""Which embedder memory and knowledge are searched with, and where its model comes from."""

import logging
import os
import threading
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from covey.execution.threads import invoke
from covey.state.memory.api import Embedder
from covey.types.errors import ConfigError, Failure, unknown
from covey.types.schema import Options
from covey.types.values import clip

logger = logging.getLogger("covey")

KINDS = ("auto", "minilm", "tfidf")

VARIABLE = "COVEY_EMBEDDER"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENIZER, WEIGHTS = "tokenizer.json", "onnx/model.onnx"
EXTRA = ("numpy", "onnxruntime", "tokenizers", "huggingface_hub")
INSTALL = "install covey with its memory extra"


class MemorySettings(Options):
    embedder: str = "auto"
    """`auto` is MiniLM if the `memory` extra is installed and the model loads, and else `tfidf`,
    which searches by words with BM25. `provider/model` is a provider's embedding model."""
    model_folder: str | None = Field(default=None, min_length=1)
    """A copy of the model, with `tokenizer.json` and `onnx/model.onnx`. Nothing is downloaded."""

    @field_validator("embedder")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in KINDS and "/" not in name:
            raise ValueError(unknown("embedder", name, [*KINDS, "provider/model"]))
        return name


class Embedders:
    """Chooses a runtime's embedder once, at the first search."""

    def __init__(
        self, settings: MemorySettings, own: Embedder | None, home: Path, env: Mapping[str, str]
    ) -> None:
        if own is not None and not (isinstance(own, Embedder) and isinstance(own.name, str)):
            raise ConfigError(
                f"embedder: {own!r} should have a `name` and an `embed(texts)`. "
                'For a built-in one, pass memory={"embedder": "tfidf"} or "minilm".'
            )
        kind = settings.embedder if settings.embedder != "auto" else env.get(VARIABLE) or "auto"
        if kind not in KINDS and own is None:
            raise ConfigError(f"{VARIABLE}: {unknown('embedder', kind, KINDS)}")
        self._kind, self._home, self._folder = kind, home, settings.model_folder
        self._embedder, self._is_chosen = own, False
        self._lock = threading.Lock()

    async def chosen(self) -> Embedder | None:
        """None stands for BM25."""
        if not self._is_chosen:
            await invoke(self._choose)
        return self._embedder

    def describe(self) -> tuple[Literal["ok", "absent", "problem"], str]:
        """What a search would use. This downloads nothing."""
        if "/" in self._kind:
            return "ok", self._kind
        if self._kind == "tfidf":
            return "ok", "BM25"
        if self._kind == "auto" and not _installed():
            return "ok", f"BM25. To search by meaning: {INSTALL}"
        try:
            weights = self._files(download=False)[1:]
        except ConfigError as error:
            return ("absent", f"BM25: {error}") if self._kind == "auto" else ("problem", str(error))
        if weights:
            return "ok", f"MiniLM, from {weights[0]}"
        return "ok", f"MiniLM; the first search downloads {REPOSITORY} (90 MB)"

    def _choose(self) -> None:
        with self._lock:
            if self._is_chosen:
                return
            if self._embedder is not None:
                if not find_spec("numpy"):
                    raise ConfigError("this embedder needs numpy: pip install numpy")
                import_module("covey.state.memory.vectors")  # Import it off the event loop.
            elif self._kind == "minilm" or (self._kind == "auto" and _installed()):
                try:
                    self._embedder = self._load()
                except ConfigError as error:
                    if self._kind == "minilm":
                        raise
                    logger.warning("memory is searched with BM25: %s", error)
            self._is_chosen = True

    def _load(self) -> Embedder:
        try:
            files = self._files(download=True)
            # ONNX Runtime reports to its makers unless this is set before it is imported.
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
            from covey.state.memory.minilm import MiniLm

            return MiniLm(*files)
        except ConfigError:
            raise
        except Exception as error:  # These libraries share no base class of errors.
            cause = clip(Failure.of(error).message, 300).removesuffix(".")
            raise ConfigError(
                f"cannot load the model {self._folder or REPOSITORY}: {cause}. Set "
                "memory.model_folder to a whole copy of it, or memory.embedder to tfidf."
            ) from error

    def _files(self, *, download: bool) -> list[Path]:
        """The tokenizer and the weights. Without `download`, only the files already on disk."""
        if not _installed():
            raise ConfigError(f"memory.embedder is minilm, which needs more packages: {INSTALL}")
        if self._folder is None:
            return [path for name in (TOKENIZER, WEIGHTS) if (path := _from_hub(name, download))]
        folder = self._home / Path(self._folder).expanduser()
        for name in (TOKENIZER, WEIGHTS):
            if not (folder / name).is_file():
                raise ConfigError(
                    f"memory.model_folder: there is no {folder / name}. Fetch it with: "
                    f"hf download {REPOSITORY} {TOKENIZER} {WEIGHTS} --local-dir {folder}"
                )
        return [folder / TOKENIZER, folder / WEIGHTS]


def _installed() -> bool:
    return all(map(find_spec, EXTRA))


def _from_hub(name: str, download: bool) -> Path | None:
    """A file that was fetched before is used without asking the hub for a newer one."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(REPOSITORY, name), str):
        return Path(cached)
    return Path(hf_hub_download(REPOSITORY, name)) if download else None
