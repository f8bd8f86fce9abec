"""The HTTP endpoints."""

import asyncio
import logging
import time
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from sharded_tbe import __version__
from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.server.access import Tokens
from sharded_tbe.server.batching import Batcher, Query
from sharded_tbe.server.following import Follower
from sharded_tbe.server.limits import Occupancy, Ticket
from sharded_tbe.server.metrics import Metrics
from sharded_tbe.server.models import MODEL_NAMES
from sharded_tbe.server.protocol import (
    JSON_GROWTH,
    JSON_LENGTH,
    decode_request,
    encode_reply,
    find_json_end,
    parse_json,
)
from sharded_tbe.server.refusals import RequestError, SlowClientError
from sharded_tbe.server.state import ServerState
from sharded_tbe.server.worker import Worker

_MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")


class Inference:
    """The endpoints of the Open Inference Protocol."""

    def __init__(
        self, state: ServerState, batcher: Batcher, occupancy: Occupancy, metrics: Metrics
    ) -> None:
        self._state, self._batcher, self._metrics = state, batcher, metrics
        self._occupancy, self._limits = occupancy, occupancy.limits

    async def live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def ready(self, _: web.Request) -> web.Response:
        self._state.ready()
        return web.json_response({"ready": True})

    async def describe_server(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"name": "sharded-tbe", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    async def model_ready(self, request: web.Request) -> web.Response:
        model = self._state.ready().model(*_model_and_version(request))
        return web.json_response({"name": model.name, "ready": True})

    async def describe_model(self, request: web.Request) -> web.Response:
        deployment = self._state.serving()
        model = deployment.model(*_model_and_version(request))
        about = {"name": model.name, "versions": [deployment.served.name]}
        return web.json_response({**about, "platform": "sharded-tbe", **model.describe()})

    async def metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=await self._metrics.scrape(), headers=headers)

    async def infer(self, request: web.Request) -> web.StreamResponse:
        # What can be refused without the body is refused before it is read.
        self._state.serving().model(*_model_and_version(request))
        self._limits.check_body(request.content_length or 0)
        with self._occupancy.admit() as ticket:
            query = self._check(request, await self._read_body(request, ticket), ticket)
            outcome = await self._batcher.answer(query)
            if isinstance(outcome, Exception):
                return _reply_to_error(self._state, request, outcome)
            body, headers = encode_reply(query.request, outcome)
            del outcome  # It is a view of the whole batch's outputs.
            return await self._send(request, web.Response(body=body, headers=headers))

    async def _read_body(self, request: web.Request, ticket: Ticket) -> bytes:
        """Count the bytes as they come, since a body may be chunked or compressed."""
        chunks = []
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                while chunk := await request.content.readany():
                    self._limits.check_body(ticket.bytes + len(chunk))
                    ticket.reserve(len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            seconds = self._limits.client_seconds
            raise SlowClientError(f"the body took over {seconds:g} s (--client-timeout)") from None
        return b"".join(chunks)

    def _check(self, request: web.Request, body: bytes, ticket: Ticket) -> Query:
        json_end = find_json_end(body, request.headers.get(JSON_LENGTH))
        ticket.reserve(json_end * (JSON_GROWTH - 1))
        decoded = decode_request(body, json_end)
        name, version = _model_and_version(request)
        binding = self._state.serving().model(name, version).bind(decoded.forms)
        rows = binding.count_rows(decoded, self._limits)
        ticket.reserve(decoded.reply_bytes(rows, binding.widths))
        return Query(decoded, name, version, binding, rows, len(body))

    async def _send(self, request: web.Request, response: web.Response) -> web.Response:
        """Send a reply while it still counts as queued, so that unread ones cannot pile up."""
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response


class Admin:
    """The endpoints with which an operator chooses the version."""

    def __init__(self, state: ServerState, follower: Follower, follower_thread: Worker) -> None:
        self._state, self._follower, self._thread = state, follower, follower_thread

    async def versions(self, _: web.Request) -> web.Response:
        self._state.serving()
        return web.json_response(await self._thread.run(self._follower.describe))

    async def pin(self, request: web.Request) -> web.Response:
        self._state.serving()
        match parse_json(await request.read()):
            case {"version": str(name), **others} if not others:
                await self._thread.run(self._follower.pin, name)
            case _:
                raise RequestError('the body must be {"version": "NAME"}')
        return await self.versions(request)

    async def unpin(self, request: web.Request) -> web.Response:
        self._state.serving()
        await self._thread.run(self._follower.unpin)
        return await self.versions(request)


class ConnectionLogger(logging.LoggerAdapter[InstanceLogger]):
    """Takes aiohttp's own messages into the server's log.

    aiohttp reports a request that it cannot parse or decompress as an error, with a traceback.
    That is the client's mistake, and the client has been told.
    """

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if isinstance(kwargs.get("exc_info"), web.RequestPayloadError | HttpProcessingError):
            level = logging.DEBUG
        super().log(level, msg, *args, **kwargs)


def build_app(
    state: ServerState, inference: Inference, admin: Admin, tokens: Tokens, metrics: Metrics
) -> web.Application:
    # Probes carry no token. Whatever is in neither list needs the clients' token.
    open_routes = [
        web.get("/v2/health/live", inference.live),
        web.get("/v2/health/ready", inference.ready),
    ]
    admin_routes = [
        web.get("/admin/versions", admin.versions),
        web.put("/admin/pin", admin.pin),
        web.delete("/admin/pin", admin.unpin),
    ]
    client_routes = [
        *(web.post(f"{path}/infer", inference.infer) for path in _MODEL_PATHS),
        *(web.get(f"{path}/ready", inference.model_ready) for path in _MODEL_PATHS),
        *(web.get(path, inference.describe_model) for path in _MODEL_PATHS),
        web.get("/v2", inference.describe_server),
        web.get("/metrics", inference.metrics),
    ]
    open_handlers = {route.handler for route in open_routes}
    admin_handlers = {route.handler for route in admin_routes}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the token, give every error the protocol's form, and count inference requests."""
        start, endpoint = time.perf_counter(), request.match_info.handler
        try:
            if endpoint in admin_handlers:
                tokens.check_admin(request.headers.get("Authorization", ""))
            elif endpoint not in open_handlers:
                tokens.check_client(request.headers.get("Authorization", ""))
            response = await handler(request)
        except Exception as error:
            response = _reply_to_error(state, request, error)
        if endpoint == inference.infer:
            model = request.match_info["model"]
            model = model if model in MODEL_NAMES else "unknown"
            metrics.record_request(model, response.status, time.perf_counter() - start)
        return response

    async def close_if_draining(_: web.Request, response: web.StreamResponse) -> None:
        """Send the client's next request to another replica."""
        if state.is_draining:
            response.force_close()
            response.headers["Connection"] = "close"

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(close_if_draining)
    app.add_routes([*client_routes, *open_routes, *admin_routes])
    return app


def _model_and_version(request: web.Request) -> tuple[str, str | None]:
    return request.match_info["model"], request.match_info.get("version")


def _reply_to_error(state: ServerState, request: web.Request, error: Exception) -> web.Response:
    match error:
        case RequestError():
            return _refusal(error.status, str(error), error.headers)
        case InvalidValueError():
            return _refusal(HTTPStatus.BAD_REQUEST, str(error))
        case web.HTTPException():
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            return _refusal(
                error.status, f"{request.method} {request.path}: {error.reason}", allowed
            )
        case web.RequestPayloadError() | HttpProcessingError() | ConnectionError():
            refusal = _refusal(HTTPStatus.BAD_REQUEST, f"the body cannot be read: {error}")
            refusal.force_close()  # aiohttp closes the connection, so the client must not reuse it.
            return refusal
    state.logger.error("%s %r failed", request.method, request.path, exc_info=error)
    message = f"an internal error; see the log of server {state.logger.uuid}"
    return _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, message)


def _refusal(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)
