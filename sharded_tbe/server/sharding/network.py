"""Messages between rank 0 and the other ranks, over Gloo's point-to-point calls."""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_tbe._util.launchers import Launch, launched_ranks_per_host
from sharded_tbe._util.ranks import start_process_group
from sharded_tbe.errors import InvalidStateError
from sharded_tbe.server.sharding.messages import Lane, Message, decode, encode, encoded_size

MEETING_TIMEOUT = timedelta(minutes=10)
# Gloo has no wait without a limit, so an idle lane waits for this many seconds: ten years.
FOREVER = 10 * 365 * 24 * 3600.0
# A receiver must name a size before it has seen the message. So a message's first frame has this
# many bytes, plus those of the tensors that a command has asked for, and a second has any rest.
FRAME_BYTES = 4096

_MEETING_POLL_SECONDS = 0.05
_BLAME_SECONDS = 1.0
_UNUSED_TAG = max(Lane) + 1


class Network:
    """This rank's connections. When one fails all are closed, which ends every wait on any rank."""

    def __init__(self, launch: Launch) -> None:
        self.rank = launch.rank
        self.peers = range(1, launch.size) if launch.rank == 0 else range(1)
        self.failure: str | None = None
        self._has_failed = threading.Event()

    def send(
        self, peer: int, lane: Lane, message: Message, expected_bytes: int = 0
    ) -> Callable[[float], None]:
        """Begin to send. The result waits, for up to so many seconds, until all has left."""
        first_bytes = FRAME_BYTES + expected_bytes
        data = encode(message, first_bytes)
        frames = [data] if len(data) == first_bytes else [data[:first_bytes], data[first_bytes:]]
        with self._talking_to(peer):
            works = [dist.isend(frame, peer, tag=lane) for frame in frames]

        def finish(timeout: float) -> None:
            for work in works:
                self._wait(work, peer, timeout)

        return finish

    def receive(self, peer: int, lane: Lane, expected_bytes: int = 0) -> Callable[[float], Message]:
        """Begin to receive. The result waits, for up to so many seconds, for the message."""
        first = _buffer(FRAME_BYTES + expected_bytes)
        with self._talking_to(peer):
            work = dist.irecv(first, peer, tag=lane)

        def finish(timeout: float) -> Message:
            self._wait(work, peer, timeout)
            if encoded_size(first) == len(first):
                return decode(first)
            whole = _buffer(encoded_size(first))
            whole[: len(first)] = first
            with self._talking_to(peer):
                rest = dist.irecv(whole[len(first) :], peer, tag=lane)
            self._wait(rest, peer, timeout)
            return decode(whole)

        return finish

    def hang_up(self, reason: str) -> None:
        """Close every connection. Only the first reason is kept, since the rest follow from it."""
        self.failure = self.failure or reason
        self._has_failed.set()
        # Gloo closes all of a group's connections when a wait times out, and in no other way.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                work = dist.irecv(_buffer(1), peer, tag=_UNUSED_TAG)
                assert work is not None
                work.wait(timedelta(milliseconds=1))

    def _wait(self, work: dist.Work | None, peer: int, timeout: float) -> None:
        assert work is not None
        with self._talking_to(peer, timeout):
            work.wait(timedelta(seconds=timeout))

    @contextlib.contextmanager
    def _talking_to(self, peer: int, timeout: float = FOREVER) -> Iterator[None]:
        """Turn an error of Gloo's, whose kinds differ only in their text, into the failure."""
        if self.failure:
            raise InvalidStateError(self.failure)
        try:
            yield
        except RuntimeError as error:
            reason = f"rank {peer} is gone: {_cause(error)}"
            if "Timed out waiting" in str(error):
                reason = f"rank {peer} has not answered for {timeout:g} s"
            elif "Application timeout" in str(error):
                # Another lane's wait has timed out, and that lane knows which rank is to blame.
                self._has_failed.wait(_BLAME_SECONDS)
            self.hang_up(reason)
            raise InvalidStateError(self.failure) from error


@contextlib.contextmanager
def connect(launch: Launch) -> Iterator[Network]:
    """Meet the other ranks. No thread may use the network after this has ended."""
    if launched_ranks_per_host(launch.size) == launch.size and "LOCAL_WORLD_SIZE" in os.environ:
        # Ranks that share a host need no port that other hosts can reach.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=MEETING_TIMEOUT))
        store = dist.PrefixStore("sharded-tbe", store)
        attempt = _open_attempt(store, launch.size) if launch.rank == 0 else _join(store, launch)
        start_process_group(
            "gloo",
            store=dist.PrefixStore(attempt, store),
            rank=launch.rank,
            world_size=launch.size,
            timeout=MEETING_TIMEOUT,
        )
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise InvalidStateError(
            f"the {launch.size} ranks could not meet: {_cause(error)}"
        ) from error
    try:
        yield Network(launch)
    finally:
        dist.destroy_process_group()


def _open_attempt(store: dist.Store, size: int) -> str:
    """Give every rank a new name for this start of the group, under which its keys are kept.

    torchrun's store outlives a restart, with the addresses of ranks that are gone, and its count
    of restarts can differ between hosts. So each rank leaves a random ticket, and is answered
    under that. An answer to the ticket of a rank that is gone is never read.
    """
    attempt = uuid.uuid4().hex
    deadline = time.monotonic() + MEETING_TIMEOUT.total_seconds()
    while missing := [rank for rank in range(1, size) if not store.check([f"{attempt}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {missing} did not come within {MEETING_TIMEOUT}")
        for rank in missing:
            if store.check([f"ticket/{rank}"]):
                store.set(f"answer/{store.get(f'ticket/{rank}').decode()}", attempt)
        time.sleep(_MEETING_POLL_SECONDS)
    return attempt


def _join(store: dist.Store, launch: Launch) -> str:
    """The name that rank 0 has given to this start of the group."""
    ticket = uuid.uuid4().hex
    store.set(f"ticket/{launch.rank}", ticket)
    attempt = store.get(f"answer/{ticket}").decode()
    store.set(f"{attempt}/{launch.rank}", "here")
    return attempt


def _buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


def _cause(error: Exception) -> str:
    """The first sentence of an error of torch's, without its place in the source."""
    return re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
