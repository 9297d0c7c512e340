"""Where a provider's requests go, and how they are authenticated."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from covey.models.failures import ProviderError
from covey.models.providers import CLOUDS, Provider, aws_region, google_region
from covey.types.errors import chain_of

if TYPE_CHECKING:
    from yarl import URL

_DEFAULT_HEADERS = {
    "accept": "application/json",
    "content-type": "application/json",
    "user-agent": "covey",
}
_GOOGLE_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Endpoint:
    """`headers` go with every request. Their names are in lower case."""

    def __init__(self, provider: Provider, address: str) -> None:
        self.address = address
        self._query = provider.query
        self._urls: dict[str, URL] = {}
        self.headers = dict(_DEFAULT_HEADERS)
        if provider.key:
            self.headers["authorization"] = f"Bearer {provider.key}"
            if provider.name == "azure":
                self.headers["api-key"] = provider.key
            elif provider.api == "anthropic" and provider.name not in ("anthropic", *CLOUDS):
                self.headers["x-api-key"] = provider.key  # Some compatible servers read only this.
        if provider.login:
            self.headers["authorization"] = f"Basic {provider.login}"
        self.headers |= {name.lower(): value for name, value in provider.headers.items()}

    def url(self, path: str) -> "URL":
        """`path` is quoted already."""
        if path not in self._urls:
            from yarl import URL

            base = str(URL(self.address)).rstrip("/")
            self._urls[path] = URL(base + path, encoded=True).with_query(self._query)
        return self._urls[path]

    async def signed(self, url: "URL", headers: dict[str, str], body: bytes) -> Mapping[str, str]:
        """Returns all the headers for a request: `headers`, the defaults and authentication."""
        return self.headers | headers


def endpoint_of(provider: Provider, env: Mapping[str, str]) -> Endpoint:
    """This may block, to import a cloud's library and to read its files."""
    if provider.name == "bedrock":
        return _Bedrock(provider, env)
    if provider.name == "vertex":
        return _Vertex(provider, env)
    if provider.api == "anthropic":
        return Endpoint(provider, provider.address.removesuffix("/v1"))
    return Endpoint(provider, provider.address)


class _Cloud(Endpoint, ABC):
    """A cloud endpoint. Without an API key, it finds credentials as the cloud's own tools do."""

    def __init__(self, provider: Provider, address: str) -> None:
        super().__init__(provider, provider.address or address)
        self._signing_in = threading.Lock()

    async def signed(self, url: "URL", headers: dict[str, str], body: bytes) -> Mapping[str, str]:
        headers = self.headers | headers
        if "authorization" in headers:
            return headers
        try:
            return await asyncio.to_thread(self._sign, url, headers, body)
        except Exception as error:
            # Each library has many errors for missing credentials. Only an outage is retried.
            status = None if self._is_outage(error) else 401
            raise ProviderError(f"cannot sign in: {error}", status) from None

    @abstractmethod
    def _sign(self, url: "URL", headers: dict[str, str], body: bytes) -> Mapping[str, str]: ...

    @abstractmethod
    def _is_outage(self, error: BaseException) -> bool: ...


class _Bedrock(_Cloud):
    def __init__(self, provider: Provider, env: Mapping[str, str]) -> None:
        from boto3 import Session  # type: ignore[import-untyped]

        self._session = Session(
            aws_access_key_id=env.get("AWS_ACCESS_KEY_ID") or None,
            aws_secret_access_key=env.get("AWS_SECRET_ACCESS_KEY") or None,
            aws_session_token=env.get("AWS_SESSION_TOKEN") or None,
            profile_name=env.get("AWS_PROFILE") or None,
            region_name=aws_region(env),
        )
        self._region = self._session.region_name
        if not self._region:
            raise ValueError("the AWS profile has no region; set AWS_REGION")
        super().__init__(provider, f"https://bedrock-runtime.{self._region}.amazonaws.com")

    def _sign(self, url: "URL", headers: dict[str, str], body: bytes) -> Mapping[str, str]:
        from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
        from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

        with self._signing_in:
            credentials = self._session.get_credentials()
        if credentials is None:
            raise LookupError("no AWS credentials were found")
        request = AWSRequest("POST", str(url), headers, body)
        SigV4Auth(credentials.get_frozen_credentials(), "bedrock", self._region).add_auth(request)
        return dict(request.headers)

    def _is_outage(self, error: BaseException) -> bool:
        from botocore import exceptions  # type: ignore[import-untyped]

        outages = (exceptions.ConnectionError, exceptions.HTTPClientError)
        return any(isinstance(each, outages) for each in chain_of(error))


class _Vertex(_Cloud):
    def __init__(self, provider: Provider, env: Mapping[str, str]) -> None:
        region = google_region(env)
        host = _GOOGLE_HOSTS.get(region, f"{region}-aiplatform.googleapis.com")
        super().__init__(provider, f"https://{host}/v1")
        self._credentials: Any = None

    def _sign(self, url: "URL", headers: dict[str, str], body: bytes) -> Mapping[str, str]:
        from google.auth import default
        from google.auth.transport.requests import Request

        with self._signing_in:
            self._credentials = self._credentials or default(scopes=[_GOOGLE_SCOPE])[0]
            if not self._credentials.valid:
                self._credentials.refresh(Request())
            return headers | {"authorization": f"Bearer {self._credentials.token}"}

    def _is_outage(self, error: BaseException) -> bool:
        from google.auth.exceptions import TransportError

        return isinstance(error, TransportError)
