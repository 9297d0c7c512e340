"""`web`: the user agent that covey sends, and the service behind `web_search`."""

from collections.abc import Mapping
from typing import Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, field_validator, model_validator

from covey.models.settings import BaseUrl, KeyVariable, is_address
from covey.tools.web.services import SERVICES, Account, ServiceName
from covey.types.errors import ToolError
from covey.types.schema import Options, invalid
from covey.types.variables import VARIABLE, expanded, unset

NO_SERVICE = (
    "set BRAVE_API_KEY, TAVILY_API_KEY or SEARXNG_URL in the environment or in .env, "
    "or web.search in covey.yaml"
)
_ONE_LINE = 'should be one line, such as "Acme research ops@example.com"'


class SearchSettings(Options):
    service: ServiceName | None = None
    """By default, the first service whose usual environment variables are set."""
    base_url: BaseUrl | None = Field(default=None, repr=False)
    api_key_env: KeyVariable | None = None
    """The name of the environment variable that holds the key."""
    engine_id: str | None = None
    """The id of the Google search engine, which Google calls `cx`."""

    @model_validator(mode="after")
    def _check_service_options(self) -> Self:
        # Otherwise the environment would decide whose key goes to which address.
        if self.service is None and (self.base_url or self.api_key_env or self.engine_id):
            raise invalid([(("service",), f"is needed too. Choose from: {', '.join(SERVICES)}.")])
        if self.engine_id and self.service != "google":
            raise invalid([(("engine_id",), "is only for google")])
        if self.api_key_env and self.service == "searxng":
            raise invalid([(("api_key_env",), "is not for searxng, which takes no key")])
        return self

    def account(self, env: Mapping[str, str]) -> Account | str:
        """What to search with, or else what the user should set, as in `set BRAVE_API_KEY`."""
        if self.service:
            return self._account_for(self.service, env)
        accounts = (self._account_for(name, env) for name in SERVICES)
        return next((each for each in accounts if isinstance(each, Account)), NO_SERVICE)

    def _account_for(self, name: ServiceName, env: Mapping[str, str]) -> Account | str:
        service = SERVICES[name]
        variable = self.api_key_env or service.key_variable
        key = env.get(variable, "").strip() if variable else ""
        base_url = self.base_url or service.base_url or env.get("SEARXNG_URL", "").strip()
        engine_id = self.engine_id or env.get("GOOGLE_CSE_ID", "").strip()
        if variable and not key:
            return f"set {variable} in the environment or in .env"
        if not is_address(base_url):
            return "set SEARXNG_URL or web.search.base_url to an http:// or https:// address"
        if name == "google" and not engine_id:
            return "set GOOGLE_CSE_ID or web.search.engine_id"
        return Account(service, base_url.rstrip("/"), variable, key, engine_id)


class WebSettings(Options):
    user_agent: str | None = None
    """Sent with every request. Some sites want contact details in it. It may hold `${VAR}`."""
    search: SearchSettings = Field(default_factory=SearchSettings.model_construct)
    """The service behind `web_search`."""

    @field_validator("user_agent")
    @classmethod
    def _check_user_agent(cls, text: str | None) -> str | None:
        if text is not None and not _is_valid_header_value(text):
            raise ValueError(_ONE_LINE)
        return text

    def user_agent_header(self, env: Mapping[str, str]) -> str:
        """The user agent to send. Only a run that uses the web needs its variables set."""
        template = self.user_agent or "covey"
        if missing := unset(VARIABLE.finditer(template), env):
            raise ToolError(
                f"web.user_agent needs {' and '.join(missing)}, which is not set. "
                "The user can set it in the environment or in .env."
            )
        if not _is_valid_header_value(text := expanded(template, env).strip()):
            raise ToolError(f"web.user_agent, with its variables filled in, {_ONE_LINE}")
        return text

    def credentials(self, env: Mapping[str, str]) -> list[str]:
        """The values to keep out of results and the journal."""
        variables = [self.search.api_key_env, *(each.key_variable for each in SERVICES.values())]
        urls = [self.search.base_url or "", env.get("SEARXNG_URL", "").strip()]
        passwords = [urlsplit(url).password or "" for url in urls if is_address(url)]
        keys = [env.get(name, "") for name in variables if name]
        return [each for each in (*keys, *passwords, *map(unquote, passwords)) if each]


def _is_valid_header_value(text: str) -> bool:
    return bool(text.strip()) and text.isprintable()
