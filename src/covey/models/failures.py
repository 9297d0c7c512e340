"""Classifies a provider's errors by what can be done about them."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from covey.models.providers import CLOUDS, Provider
from covey.types.errors import ModelError
from covey.types.values import Json, as_text

# An error inside a stream has a name in place of a status.
_STATUSES = {
    r"rate_limit|throttling|resource_exhausted": 429,
    r"authentication|permission|invalid_api_key|accessdenied": 401,
    r"billing_error": 402,
    r"invalid|validation|bad_?request|not_found|policy|content_filter": 400,
}
_BILLING = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_hard_limit|spend_limit_(reached|exceeded)"
    r"|usage_limit_exceeded|credit balance is too low|insufficient (balance|credits)"
)
_CONTEXT = re.compile(
    r"(prompt|input) is too long|context[ _](length|window|size|limit)|maximum model length"
    r"|input token count .* exceeds|request_too_large"
)
_STALE = re.compile(
    r"bound to a different conversation|signature.{0,40}thinking|thinking.{0,40}signature"
    r"|thinking.{0,40}cannot be modified|expected `thinking`|invalid_encrypted_content"
    r"|thought.signature|of type 'reasoning'|'reasoning' item|item with id 'rs_"
)
_SCHEMA = re.compile(
    r"response_format|json_schema|output_config|text\.format|response.mime.type|response_schema"
    r"|grammar|schema (is too|conversion)"
)
_NO_STREAMS = re.compile(
    r"\bstream(ing)?\b.{0,40}(not (yet )?(supported|implemented)|unsupported)"
    r"|(not support|unsupported).{0,40}\bstream(ing)?\b"
)


class ProviderError(Exception):
    """A failed request, with the provider's own message, which may contain a secret."""

    def __init__(
        self, body: Json, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        if isinstance(body, list) and body:  # Google wraps its errors in a list.
            body = body[0]
        error = (body.get("error") or body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        self.message = as_text(fields.get("message") or fields.get("detail") or error)
        if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
            self.message += f": {as_text(metadata['raw'])}"  # OpenRouter passes on the cause here.
        super().__init__(self.message)
        self.headers = headers or {}
        labels = " ".join(str(fields.get(key, "")) for key in ("type", "code", "status", "details"))
        self.status = status or _implied_status(fields.get("code"), labels.lower())
        self._search_text = f"{labels} {fields.get('param', '')} {self.message[:4000]}".lower()

    @property
    def is_about_the_schema(self) -> bool:
        return self.status in (400, 422) and bool(_SCHEMA.search(self._search_text))

    @property
    def refused_field(self) -> str | None:
        """The streaming field that the server rejected, if that is what the error is about."""
        if self.status not in (400, 422, 501):
            return None
        if _NO_STREAMS.search(self._search_text):
            return "stream"
        return "stream_options" if "stream_options" in self._search_text else None

    @property
    def kind(self) -> str:
        status, words = self.status, self._search_text
        if status == 402 or _BILLING.search(words) or (status == 400 and "usage limits" in words):
            return "billing"
        if status == 429:
            return "rate_limit"
        if status in (401, 403) or "api key not valid" in words or "valid api key" in words:
            return "auth"
        if status == 413 or _CONTEXT.search(words):
            return "context"
        return "stale_thinking" if status < 500 and _STALE.search(words) else "model"

    def explained(self, model: str, provider: Provider, safe_message: str) -> ModelError:
        """Converts this error to a `ModelError`. `safe_message` is the redacted message."""
        kind = self.kind
        retryable = False
        if kind in ("model", "rate_limit"):
            default = self.status in (408, 409, 429) or self.status >= 500
            should_retry = self.headers.get("x-should-retry", "")
            retryable = {"true": True, "false": False}.get(should_retry, default)
        status = f" (HTTP {self.status})" if self.headers else ""
        message = (
            f"{model}: {safe_message.rstrip('.')}{status}. {self._advice(kind, provider)}".strip()
        )
        wait = _retry_after(self.headers)
        return ModelError(message, kind=kind, retryable=retryable, retry_after=wait)

    def _advice(self, kind: str, provider: Provider) -> str:
        if kind == "auth":
            if provider.key_variables and provider.name != "bedrock":
                return f"Check {provider.key_variables[0]}, and that it may use this model."
            if provider.name in CLOUDS:
                return "Check your cloud credentials, and that they may use this model."
            return f"Check the key; providers.{provider.name}.api_key_env names its variable."
        if kind == "billing":
            return f"Add credit or raise the spending limit at {provider.name}, then resume."
        if kind == "context":
            return "Give the agent less to read, or a model with a larger window."
        if kind == "model" and self.status in (404, 405):
            if provider.name == "ollama":
                return "Check the model's name, and fetch it with `ollama pull`."
            also = ", and the provider's base_url and api" if provider.moved else ""
            return f"Check the model's name{also}."
        if 300 <= self.status < 400:
            return "Redirects are not followed; set base_url to the final address."
        return ""


def _implied_status(code: Json, labels: str) -> int:
    if str(code).isdecimal() and 400 <= int(code) < 600:
        return int(code)
    return next((status for words, status in _STATUSES.items() if re.search(words, labels)), 500)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0)
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(date.timestamp() - time.time(), 0)
    return None
