"""Asks Ollama which window it runs a model with. Ollama cuts a longer prompt without a word."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import urlsplit

from covey.models.failures import ProviderError
from covey.models.providers import Provider
from covey.models.transport import Transport
from covey.types.secrets import Secrets
from covey.types.values import Json, encode

PORT = 11434


def is_ollama(provider: Provider) -> bool:
    return provider.name == "ollama" or provider.address.endswith(f":{PORT}/v1")


async def loaded_window(
    provider: Provider, model: str, env: Mapping[str, str], secrets: Secrets
) -> int | None:
    """None if the server does not say. The window is fixed when the model is loaded."""
    parts = urlsplit(provider.url)
    root = parts._replace(path=parts.path.rstrip("/").removesuffix("/v1")).geturl()
    transport = Transport(replace(provider, url=root), env, secrets)
    try:
        # With no prompt, this only loads the model, as the first call would. It also replaces a
        # copy that another client has loaded with another window.
        await transport.json("/api/generate", encode({"model": model, "stream": False}))
        return _window_in(await transport.json("/api/ps", None), model)
    except ProviderError as error:
        if error.status >= 500:  # The server is down or busy, so the next attempt asks again.
            raise
        return None
    finally:
        await transport.aclose()


def _window_in(running: Json, model: str) -> int | None:
    names = (model.casefold(), f"{model}:latest".casefold())
    listed = running.get("models") if isinstance(running, dict) else None
    windows = (
        e.get("context_length") for e in listed or () if str(e.get("name")).casefold() in names
    )
    return next(windows, None)
