"""`sharded-tbe serve`: its flags, its log and its signals."""

import asyncio
import logging
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from sharded_tbe._util.checks import check_count
from sharded_tbe._util.documents import Size
from sharded_tbe._util.launchers import LOOPBACK, MAX_PORT
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.server.access import (
    ADMIN_TOKEN_VARIABLE,
    TOKEN_VARIABLE,
    Tokens,
    read_token,
    tls_context,
)
from sharded_tbe.server.collector import seldom_collecting
from sharded_tbe.server.hosting import DEFAULT_RANK_TIMEOUT, HostingOptions, table_host
from sharded_tbe.server.limits import MAX_BODY_BYTES, MIB, Limits
from sharded_tbe.server.sharding.planning import Sharding
from sharded_tbe.sizing import DEFAULT_CACHE_FRACTION, Placement

if TYPE_CHECKING:
    from sharded_tbe.server.running import Server

_LIMITS = Limits()
_DAY = 86_400


def _options_of(panel: str) -> Any:
    """`typer.Option`, for one panel of the help page."""
    return lambda help, *names, **more: typer.Option(
        *names, help=help, rich_help_panel=panel, **more
    )


_access, _versions, _memory, _limit = map(_options_of, ("Access", "Versions", "Memory", "Limits"))


def serve(
    export: Annotated[
        Path, typer.Argument(help="An export, or a folder of exports.", show_default=False)
    ],
    port: Annotated[int, _access("0 takes a free one.", min=0, max=MAX_PORT)] = 8000,
    host: Annotated[str, _access("The address to listen on; 0.0.0.0 is all.")] = LOOPBACK,
    token_file: Annotated[
        Path | None, _access(f"The bearer token that clients need. Or set {TOKEN_VARIABLE}.")
    ] = None,
    admin_token_file: Annotated[
        Path | None, _access(f"The token that turns on /admin. Or set {ADMIN_TOKEN_VARIABLE}.")
    ] = None,
    tls_cert: Annotated[Path | None, _access("Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, _access("The certificate's key.")] = None,
    allow_import: Annotated[
        bool, _access("Import the model's class if an export names one.", "--allow-import")
    ] = False,
    deltas: Annotated[
        Path | None, _versions("The folder of deltas; by default `deltas` beside the export.")
    ] = None,
    pin: Annotated[str | None, _versions("Serve this version, and follow nothing.")] = None,
    poll: Annotated[
        float, _versions("Seconds between looks for exports and deltas.", min=0.01, max=_DAY)
    ] = 1.0,
    devices: Annotated[
        str | None, _memory("Such as cuda:0,cuda:1. By default one GPU, if there is one.")
    ] = None,
    placement: Annotated[
        Placement | None, _memory("For all tables. By default the planner chooses.")
    ] = None,
    sharding: Annotated[
        Sharding | None, _memory("For all tables, on several devices. By default as planned.")
    ] = None,
    cache_fraction: Annotated[
        float, _memory("The share of the cached tables' rows that the cache holds.")
    ] = DEFAULT_CACHE_FRACTION,
    hbm: Annotated[
        str | None, _memory("What all loaded exports may use on each device.", metavar="SIZE")
    ] = None,
    host_memory: Annotated[
        str | None, _memory("The same for each host's memory.", metavar="SIZE")
    ] = None,
    rank_timeout: Annotated[
        float, _memory("Under torchrun, the seconds of silence after which a rank is dead.")
    ] = DEFAULT_RANK_TIMEOUT,
    max_body: Annotated[
        str, _limit("A request's body.", metavar="SIZE")
    ] = f"{_LIMITS.body_bytes // MIB}MiB",
    max_rows: Annotated[int, _limit("Rows in a request or a batch.", min=1)] = _LIMITS.rows,
    max_ids: Annotated[int, _limit("Ids in a request or a batch.", min=1)] = _LIMITS.ids,
    max_queue: Annotated[int, _limit("Requests in the server at once.", min=1)] = _LIMITS.queue,
    max_queue_bytes: Annotated[
        str, _limit("Their bodies and replies together.", metavar="SIZE")
    ] = f"{_LIMITS.queue_bytes // MIB}MiB",
    client_timeout: Annotated[
        float, _limit("Seconds to send a body, or to read a reply.", min=0.01, max=_DAY)
    ] = _LIMITS.client_seconds,
    drain_delay: Annotated[
        float, _limit("Seconds to go on listening after SIGTERM, unready.", min=0, max=_DAY)
    ] = 0.0,
) -> None:
    """Serve an export over HTTP, and follow its deltas and its successors."""
    from sharded_tbe.server.running import Server, ServerOptions

    if not host.strip():  # To a socket, an empty address means all of them.
        raise InvalidValueError("--host is empty; to listen on every address, give 0.0.0.0")
    hosting = HostingOptions(
        devices=() if devices is None else tuple(name.strip() for name in devices.split(",")),
        placement=placement,
        cache_fraction=cache_fraction,
        hbm=None if hbm is None else _parse_size("--hbm", hbm),
        host=None if host_memory is None else _parse_size("--host-memory", host_memory),
        sharding=sharding,
        rank_timeout=rank_timeout,
    )
    limits = Limits(
        body_bytes=_parse_size("--max-body", max_body, MAX_BODY_BYTES),
        rows=max_rows,
        ids=max_ids,
        queue=max_queue,
        queue_bytes=_parse_size("--max-queue-bytes", max_queue_bytes),
        client_seconds=client_timeout,
    )
    tokens = Tokens(
        read_token(token_file, TOKEN_VARIABLE), read_token(admin_token_file, ADMIN_TOKEN_VARIABLE)
    )
    options = ServerOptions(
        export=export,
        deltas=deltas,
        pin=pin,
        poll_seconds=poll,
        allow_import=allow_import,
        address=host,
        port=port,
        tokens=tokens,
        tls=tls_context(tls_cert, tls_key),
        limits=limits,
        drain_delay=drain_delay,
    )
    _log_to_stderr()
    with seldom_collecting(), table_host(hosting) as tables:
        if tables is None:
            return
        server = Server(options, tables)
        asyncio.run(_run(server))
    if server.has_threads:
        # Python would end them inside torch's code, which aborts. They write nothing.
        os._exit(0)


async def _run(server: "Server") -> None:
    try:
        url = await server.listen()
        models = await server.load()
        # Until now there was nothing to drain, so a signal just ended the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        print(f"Serving {' and '.join(models)} at {url}", flush=True)
        await server.run()
    finally:
        await server.close()


def _parse_size(flag: str, text: str, limit: int = 2**62) -> int:
    try:
        size = TypeAdapter(Size).validate_python(text)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InvalidValueError(
            f"{flag} must be a size like 64MiB, not {text!r}: {cause}"
        ) from None
    return check_count(f"{flag}, in bytes,", int(size), 1, limit)


def _log_to_stderr() -> None:
    """Write each message as one line, which is what collectors of logs expect."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("sharded_tbe")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [handler], False
