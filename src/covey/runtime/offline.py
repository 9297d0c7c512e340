"""What an execution needs to run with no model, no server and no write to the journal."""

from dataclasses import dataclass
from typing import NoReturn

from covey.execution.protocols import Listener, Model, ModelLike
from covey.runtime.manager import RunManager
from covey.runtime.services import RuntimeServices
from covey.runtime.tool_lookup import ToolLookup
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.messages import Reply, Request
from covey.types.outcome import Answer


def offline_services(manager: RunManager) -> RuntimeServices:
    services = _OfflineServices(manager.services.config, manager.run_child)
    services.tool_lookup = ToolLookup(services.registry, services.mcp, None)
    return services


class _OfflineServices(RuntimeServices):
    def choose_models(self, own: ModelLike | None, terms: ev.Terms) -> list[Model]:
        try:
            return super().choose_models(own, terms)
        except ConfigError:  # No model is called, so none has to exist.
            return [_AbsentModel()]


@dataclass(frozen=True)
class _AbsentModel:
    name = "absent/model"
    context = max_output = cache_minimum = price = None

    async def reply(self, request: Request, listener: Listener) -> Reply:
        raise AssertionError("a replay reached a model")


class NullWriter:
    def append(self, event: ev.Event) -> None:
        pass

    announce = append

    async def flush(self, *, sync: bool = False) -> None:
        pass

    async def once(self, id: str, work: object) -> NoReturn:
        raise AssertionError("a replay reached shared state")

    async def attach(self, texts: object) -> None:
        pass

    async def post(self, wait: str, answer: Answer) -> Answer:
        return answer

    async def answers(self) -> dict[str, Answer]:
        return {}
