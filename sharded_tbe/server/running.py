"""A server's life: it listens, loads, follows, and then drains or fails."""

import asyncio
import contextlib
import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from sharded_tbe.errors import InvalidStateError, InvalidValueError
from sharded_tbe.server.access import Tokens
from sharded_tbe.server.app import Admin, ConnectionLogger, Inference, build_app
from sharded_tbe.server.batching import Batcher
from sharded_tbe.server.catalog import Catalog
from sharded_tbe.server.following import Follower
from sharded_tbe.server.hosting import TableHost
from sharded_tbe.server.limits import Limits, Occupancy
from sharded_tbe.server.metrics import Metrics
from sharded_tbe.server.refusals import UnavailableError
from sharded_tbe.server.state import ServerState
from sharded_tbe.server.worker import Worker

DRAIN_SECONDS = 25.0  # Kubernetes and torchrun kill a process 30 s after they ask it to stop.
FAILED_SECONDS = 1.0  # How long a server that has failed says so, before it exits.
_WATCH_SECONDS = 0.02
_CLOSE_SECONDS = 1.0
_BACKLOG = 1024


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """All that the operator has said, except about the tables' memory."""

    export: Path
    deltas: Path | None = None
    pin: str | None = None
    poll_seconds: float = 1.0
    allow_import: bool = False
    address: str = "127.0.0.1"
    port: int = 8000
    tokens: Tokens = field(default_factory=Tokens)
    tls: ssl.SSLContext | None = None
    limits: Limits = field(default_factory=Limits)
    drain_delay: float = 0.0


class Server:
    """One server. Call `listen`, `load`, `run` and `close` in that order, in one event loop."""

    def __init__(self, options: ServerOptions, host: TableHost) -> None:
        catalog = Catalog(options.export, options.deltas)
        self._options = options
        self._state = state = ServerState(host)
        self._occupancy = Occupancy(options.limits)
        metrics = Metrics(state, self._occupancy)
        self._batcher = Batcher(state, options.limits, metrics)
        self._follower = Follower(state, catalog, metrics, allow_import=options.allow_import)
        self._follower_thread = Worker("versions")
        inference = Inference(state, self._batcher, self._occupancy, metrics)
        admin = Admin(state, self._follower, self._follower_thread)
        self._runner = web.AppRunner(
            build_app(state, inference, admin, options.tokens, metrics),
            access_log=None,
            logger=ConnectionLogger(state.logger),
            handler_cancellation=True,
            shutdown_timeout=_CLOSE_SECONDS,
        )
        self._asked_to_stop = asyncio.Event()

    async def listen(self) -> str:
        """Open the port, and return its URL. The server is not ready until `load` ends."""
        options = self._options
        await self._runner.setup()
        site = web.TCPSite(
            self._runner, options.address, options.port, ssl_context=options.tls, backlog=_BACKLOG
        )
        try:
            await site.start()
        except OSError as error:
            raise InvalidValueError(
                f"cannot listen on port {options.port} of {options.address!r}: {error.strerror}"
            ) from None
        addresses = self._runner.addresses
        is_local = all(ipaddress.ip_address(each[0]).is_loopback for each in addresses)
        if not is_local and options.tokens.client is None:
            self._state.logger.warning("other hosts can call this server, and need no token")
        elif not is_local and options.tls is None:
            self._state.logger.warning("without --tls-cert, tokens cross the network unencrypted")
        address, port = addresses[0][:2]
        address = f"[{address}]" if ":" in address else address
        url = f"{'https' if options.tls else 'http'}://{address}:{port}"
        self._state.logger.info("listening on %s", url)
        return url

    async def load(self) -> list[str]:
        """Load the first version, and return the names of its models."""
        await self._follower_thread.run(self._follower.start, self._options.pin)
        return self._state.serving().model_names

    async def run(self) -> None:
        """Answer requests until `stop` is called and they have drained. Raises if it fails."""
        tasks = [
            asyncio.create_task(work)
            for work in (self._batcher.run(), self._follow(), self._watch(), self._drain())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    def stop(self) -> None:
        self._asked_to_stop.set()

    async def close(self) -> None:
        """Close the port and the connections, and end the threads."""
        self._state.is_draining = True
        self._batcher.refuse_all(UnavailableError("the server is stopping"))
        await self._runner.cleanup()
        # The first thread gives work to the second, so it ends first.
        self._follower_thread.stop(_CLOSE_SECONDS)
        self._state.model_thread.stop(_CLOSE_SECONDS)

    @property
    def has_threads(self) -> bool:
        """Whether a thread has outlived `close`, as in the middle of loading an export."""
        return self._follower_thread.is_alive or self._state.model_thread.is_alive

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(self._options.poll_seconds)
            if not self._state.is_draining:
                await self._follower_thread.run(self._follower.poll)

    async def _watch(self) -> None:
        """Raise once the server has failed, and has had time to tell its clients."""
        while (failure := self._state.failure()) is None:
            await asyncio.sleep(_WATCH_SECONDS)
        self._batcher.refuse_all(UnavailableError(f"the server has failed: {failure}"))
        await asyncio.sleep(FAILED_SECONDS)
        raise InvalidStateError(f"the server has failed, and needs a restart: {failure}")

    async def _drain(self) -> None:
        """Wait for `stop`, and then for the requests that have come."""
        await self._asked_to_stop.wait()
        self._state.is_draining = True
        self._state.logger.info("stopping, with %d requests to finish", self._occupancy.requests)
        await asyncio.sleep(self._options.drain_delay)
        for site in self._runner.sites:
            await site.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                # The first wait lets in a request whose connection has only just been accepted.
                await asyncio.sleep(_WATCH_SECONDS)
                while self._occupancy.requests:
                    await asyncio.sleep(_WATCH_SECONDS)
        if self._occupancy.requests:
            self._state.logger.warning("gave up on %d requests", self._occupancy.requests)
