"""Classifies a provider's errors by what can be done about them."""

import math
import re
import time
from collections.abc import Iterable, Mapping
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
# Compiled on first use, to speed up the import.
_BILLING = (
    r"insufficient_quota|credit_balance_exhausted|billing_hard_limit|spend_limit_(reached|exceeded)"
    r"|usage_limit_exceeded|credit balance is too low|insufficient (balance|credits)"
)
_CONTEXT = (
    r"(prompt|input)( is)? too long|context[ _](length|window|size|limit)|maximum model length"
    r"|input token count.* exceeds|request_too_large|maximum (prompt|input) length"
    r"|input tokens exceed|`inputs` tokens \+ `max_new_tokens`"
    r"|reduce the length of the messages|too many tokens"
)
_STALE = (
    r"bound to a different conversation|signature.{0,40}thinking|thinking.{0,40}signature"
    r"|thinking.{0,40}cannot be modified|expected `thinking`|invalid_encrypted_content"
    r"|thought.signature|of type 'reasoning'|'reasoning' item|item with id 'rs_"
    r"|server_tool_use|encrypted_index|container.{0,80}(expired|not found)"
)
_SCHEMA = (
    r"response_format|json_schema|output_config|text\.format|response.mime.type|response_schema"
    r"|grammar|schema (is too|conversion)"
)
_NO_STREAMS = (
    r"\bstream(ing)?\b.{0,40}(not (yet )?(supported|implemented)|unsupported)"
    r"|(not support|unsupported).{0,40}\bstream(ing)?\b|verified to stream"
)
_REFUSES = (
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not permitted|not allowed|extra"
    r"|invalid (value|param|field|argument)|must be verified"
)
_MUST_THINK = (
    r"(reasoning|thinking).{0,60}(mandatory|cannot be (disabled|turned off))"
    r"|requires.{0,20}thinking|'none'.{0,40}not supported|not support 'none'"
    r"|unsupported value: 'none'|invalid.{0,20}effort.{0,20}\bnone\b"
    r"|thinking.type.disabled.{0,20}not supported"
)
_IMAGE = r"image|\bvision\b|multimodal"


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
        self._fields = fields

    @property
    def is_about_the_schema(self) -> bool:
        return self.status in (400, 422) and bool(re.search(_SCHEMA, self._search_text))

    @property
    def is_about_an_image(self) -> bool:
        is_refusal = self.status in (400, 404, 413, 415, 422, 500)  # llama.cpp answers with 500.
        return is_refusal and bool(re.search(_IMAGE, self._search_text))

    @property
    def needs_thinking(self) -> bool:
        return self.status in (400, 422) and bool(re.search(_MUST_THINK, self._search_text))

    def refused_among(self, fields: Iterable[str]) -> set[str]:
        """Those of a request's fields that the server rejected. A nested field is written a.b."""
        text = self._search_text
        if self.status not in (400, 422, 501) or self.kind != "model":
            return set()

        def is_refused(field: str) -> bool:
            if field == "stream":
                return bool(re.search(_NO_STREAMS, text))
            word = field.rpartition(".")[2].replace("summary", "summar(y|ies)")
            is_named = re.search(rf"\b{word}\b", text)
            return bool(is_named and ("_" in word or re.search(_REFUSES, text)))

        return set(filter(is_refused, fields))

    @property
    def failed_call(self) -> str | None:
        """Groq reports a model's bad tool call as an error. Returns the tool's name, if any."""
        if self._fields.get("code") != "tool_use_failed":
            return None
        written = f"{self._fields.get('failed_generation') or ''} {self.message}"
        found = re.search(
            r"""(?:"name"\s*:\s*"|<function=|call tool '|for tool )([\w.-]+)""", written
        )
        return found[1] if found else ""

    @property
    def kind(self) -> str:
        status, words = self.status, self._search_text
        is_over_a_limit = status == 400 and "usage limits" in words
        if status == 402 or is_over_a_limit or re.search(_BILLING, words):
            return "billing"
        if status == 429:
            return "rate_limit"
        if status in (401, 403) or "api key not valid" in words or "valid api key" in words:
            return "auth"
        if status == 413 or re.search(_CONTEXT, words):
            return "context"
        return "stale_thinking" if status < 500 and re.search(_STALE, words) else "model"

    def explained(self, model: str, provider: Provider, safe_message: str) -> ModelError:
        """Converts this error to a `ModelError`. `safe_message` is the redacted message."""
        kind = self.kind
        retryable = False
        if kind in ("model", "rate_limit"):
            default = self.status in (408, 409, 429) or self.status >= 500
            default |= self._fields.get("code") == "output_parse_failed"
            should_retry = self.headers.get("x-should-retry", "")
            retryable = {"true": True, "false": False}.get(should_retry, default)
        status = f" (HTTP {self.status})" if self.headers else ""
        message = (
            f"{model}: {safe_message.rstrip('.')}{status}. {self._advice(kind, provider)}".strip()
        )
        if (wait := _retry_after(self.headers)) is None:
            wait = _retry_delay(self._fields.get("details"))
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
            also = ", and the provider's base_url and api" if provider.has_custom_url else ""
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


def _retry_delay(details: Json) -> float | None:
    """Google gives the wait in the error's body, in the form "45s"."""
    for detail in details if isinstance(details, list) else ():
        delay = detail.get("retryDelay") if isinstance(detail, dict) else None
        if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", str(delay)):
            return float(found[1])
    return None
