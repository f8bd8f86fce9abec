"""How much a server takes on, and the account of what it has taken on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from sharded_tbe._util.memory import format_bytes
from sharded_tbe.server.refusals import BusyError, TooLargeError

MIB = 2**20
MAX_BODY_BYTES = 1024 * MIB  # A batch's text must fit Arrow's 32-bit offsets.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of requests. A batch is held to the first three too."""

    body_bytes: int = 32 * MIB
    rows: int = 16_384
    ids: int = 4_194_304
    queue: int = 1024  # Requests, from their first byte to the end of their reply.
    queue_bytes: int = 512 * MIB  # Their bodies and their replies.
    client_seconds: float = 30.0  # To send a body, and again to read a reply.

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise TooLargeError(
                f"the body is larger than the limit of {format_bytes(self.body_bytes)} (--max-body)"
            )

    def check_rows(self, name: str, rows: int) -> None:
        if rows > self.rows:
            raise TooLargeError(
                f"input {name!r} has {rows:,} rows, and the limit is {self.rows:,} (--max-rows)"
            )

    def check_ids(self, counts: dict[str, int]) -> None:
        """`counts` has the number of ids in each input."""
        if (total := sum(counts.values())) > self.ids:
            largest = max(counts, key=counts.__getitem__)
            raise TooLargeError(
                f"the request has {total:,} ids, {counts[largest]:,} of them in input "
                f"{largest!r}, and the limit is {self.ids:,} (--max-ids)"
            )


class Occupancy:
    """The requests that are in the server, and their bytes. Only the event loop changes it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self.bytes = 0

    @contextlib.contextmanager
    def admit(self) -> Iterator["Ticket"]:
        """Count a request for as long as the block lasts, or raise if the queue is full."""
        if self.requests >= self.limits.queue:
            raise BusyError(f"the queue is full, at {self.limits.queue:,} requests (--max-queue)")
        ticket = Ticket(self)
        self.requests += 1
        try:
            yield ticket
        finally:
            self.requests -= 1
            self.bytes -= ticket.bytes


class Ticket:
    """One request's share of the queue."""

    def __init__(self, occupancy: Occupancy) -> None:
        self._occupancy = occupancy
        self.bytes = 0

    def reserve(self, size: int) -> None:
        """Take `size` more bytes, or raise if there is no room for them."""
        limit = self._occupancy.limits.queue_bytes
        if self.bytes + size > limit:
            raise TooLargeError(
                f"the request and its reply need {format_bytes(self.bytes + size)}, and the limit "
                f"is {format_bytes(limit)} (--max-queue-bytes). Send fewer rows, or binary tensors"
            )
        if self._occupancy.bytes + size > limit:
            raise BusyError(f"the queue is full, at {format_bytes(limit)} (--max-queue-bytes)")
        self.bytes += size
        self._occupancy.bytes += size
