"""Replays a module's own recurring work from CUDA graphs.

Placing a batch's ids, sorting them and choosing a sweep's slots are each over a dozen launches,
which would be most of a step's time on the host.
"""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sharded_tbe.storage.capture import (
    SETTING,
    Graph,
    capture,
    graph_setting,
    outside_captures,
    thread_that_may_use_cuda,
    why_no_graphs,
)
from sharded_tbe.storage.streams import Streams

logger = logging.getLogger(__name__)

# Once another thread has stood in the way, this many requests are refused without a look at it.
_REFUSALS = 256

T = TypeVar("T")


class Capturer:
    """Says when a module may capture a graph, and captures it. By default it never may."""

    def __init__(self, streams: Streams | None = None, is_wanted: bool = False) -> None:
        self.streams = streams or Streams()
        self._setting = graph_setting()
        self.is_enabled = is_wanted and not why_no_graphs()
        self._refusals_left = 0
        self._has_warned = False

    def may_capture_now(self) -> bool:
        if not self.is_enabled:
            return False
        if self._refusals_left:
            self._refusals_left -= 1
            return False
        thread = None if self._setting == "always" else thread_that_may_use_cuda()
        if thread is not None:
            if not self._has_warned:
                logger.warning(
                    "steps take more host time while the thread %r is alive, because capturing a "
                    "CUDA graph could break it. If it never synchronizes the device nor draws "
                    "random numbers there, set %s=always",
                    thread,
                    SETTING,
                )
            self._refusals_left, self._has_warned = _REFUSALS, True
        return thread is None

    def capture(self, owner: object, work: Callable[[], Any], pool: Any = None) -> Graph:
        """A graph for `owner` to keep."""
        graphs = [capture(work, pool, self.streams.model)]
        # Destroying a graph breaks a capture, and the collector may free the owner during one.
        weakref.finalize(owner, outside_captures, graphs.clear).atexit = False
        return graphs[0]


@dataclass
class SharedPool:
    """Memory for the temporaries of graphs that run on one stream and return no tensor."""

    # That of the first graph. Torch cannot reuse the pool of a capture that has failed.
    handle: Any = None


class Recurring(Generic[T]):
    """Work on fixed tensors, which is captured after `warm_up` runs, as soon as that is allowed."""

    def __init__(self, capturer: Capturer, warm_up: int, pool: SharedPool | None = None) -> None:
        self._capturer = capturer
        self._runs_left = warm_up
        self._pool = pool or SharedPool()
        self.graph: Graph | None = None

    def run(self, work: Callable[[], T]) -> T:
        """`work` must launch the same kernels every time. Its result lasts until the next run."""
        if self.graph is None:
            self._runs_left -= 1
            if self._runs_left >= 0 or not self._capturer.may_capture_now():
                return work()
            self.graph = self._capturer.capture(self, work, self._pool.handle)
            self._pool.handle = self.graph.graph.pool()
        result: T = self.graph.replay()
        return result
