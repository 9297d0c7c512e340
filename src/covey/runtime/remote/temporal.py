"""The Temporal client. Temporal gets only the ids of runs, never their contents."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from covey.project.engine import SCHEME, Temporal, Tls
from covey.project.settings import filled
from covey.types.errors import ConfigError, CoveyError
from covey.types.values import digest

if TYPE_CHECKING:
    from temporalio.client import Client
    from temporalio.service import TLSConfig

WORKFLOW, WAKE = "covey", "wake"
CONNECT_SECONDS = 10


class Unreachable(CoveyError):
    kind = "engine"


class Scheduler:
    def __init__(
        self, settings: Temporal, lease: float, env: Mapping[str, str], folder: Path
    ) -> None:
        self.settings, self._lease, self._env, self._folder = settings, lease, env, folder
        self._client: Client | None = None
        self._connecting = asyncio.Lock()

    @property
    def address(self) -> str:
        try:
            url = filled(self.settings.url, self._env)
        except ValueError as error:
            raise ConfigError(f"engine: {error}") from None
        address = url.removeprefix(SCHEME).rstrip("/")
        if not url.startswith(SCHEME) or not address or set(address) & set("/?@ "):
            raise ConfigError(f"engine: should be {SCHEME}HOST:PORT. Put options under engine.")
        return address if address.rpartition(":")[2].isdigit() else f"{address}:7233"

    async def client(self) -> "Client":
        async with self._connecting:
            self._client = self._client or await self._connect()
        return self._client

    async def wake(self, runs: Sequence[str]) -> None:
        """Ask a worker to look at these runs. An extra wake-up is harmless."""
        client = await self.client()
        from temporalio.service import RPCError

        name = runs[0] if len(runs) == 1 else f"{runs[0]} and more ({digest(runs)})"
        try:
            await client.start_workflow(
                WORKFLOW,
                args=[list(runs), self._lease],
                id=f"{self.settings.queue}/{name}",
                task_queue=self.settings.queue,
                task_timeout=timedelta(seconds=min(self._lease, 10)),
                start_signal=WAKE,
                rpc_timeout=timedelta(seconds=CONNECT_SECONDS),
            )
        except RPCError as error:
            raise self._unreachable(error) from None

    async def workers(self) -> int:
        """How many workers have polled for work in the last few minutes."""
        client, settings = await self.client(), self.settings
        from temporalio.api.taskqueue.v1 import TaskQueue
        from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
        from temporalio.service import RPCError

        queue = TaskQueue(name=settings.queue)
        request = DescribeTaskQueueRequest(namespace=settings.namespace, task_queue=queue)
        try:
            return len((await client.workflow_service.describe_task_queue(request)).pollers)
        except RPCError as error:
            raise self._unreachable(error) from None

    async def _connect(self) -> "Client":
        try:
            from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
            from temporalio.client import Client
            from temporalio.service import RPCError
        except ImportError as error:
            raise ConfigError(
                f"engine: Temporal needs its SDK ({error}). Install covey with its temporal extra."
            ) from None
        settings, key = self.settings, None
        if settings.api_key_env and not (key := self._env.get(settings.api_key_env, "").strip()):
            raise ConfigError(f"engine: set {settings.api_key_env} to Temporal's API key")
        tls = bool(key) if settings.tls is None else settings.tls
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                client = await Client.connect(
                    self.address,
                    namespace=settings.namespace,
                    api_key=key,
                    tls=self._files(tls) if isinstance(tls, Tls) else tls,
                )
                request = DescribeNamespaceRequest(namespace=settings.namespace)
                await client.workflow_service.describe_namespace(request)
        except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
            raise self._unreachable(error) from None
        return client

    def _files(self, tls: Tls) -> "TLSConfig":
        from temporalio.service import TLSConfig

        def read(key: str, path: str | None) -> bytes | None:
            try:
                return None if path is None else (self._folder / path).read_bytes()
            except OSError as error:
                raise ConfigError(f"engine.tls.{key}: {path}: {error.strerror}") from None

        return TLSConfig(
            server_root_ca_cert=read("ca", tls.ca),
            domain=tls.server_name,
            client_cert=read("cert", tls.cert),
            client_private_key=read("key", tls.key),
        )

    def _unreachable(self, error: Exception) -> Unreachable:
        cause = str(error).rstrip(".") or "it does not answer"
        return Unreachable(
            f"cannot use Temporal at {self.address}: {cause}. Check `engine`, and that it is up."
        )
