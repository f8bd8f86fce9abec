"""Captures CUDA graphs, at moments when that can harm no other thread.

While any stream is being captured, CUDA fails a device synchronization on every thread, and torch
fails their random numbers. Either also breaks the capture.
"""

import os
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from sharded_tbe._util.checks import check_choice
from sharded_tbe._util.collector import collector_paused
from sharded_tbe._util.compat import is_capturing, stop_allocating_to_pool
from sharded_tbe._util.driver import private_stream

SETTING = "SHARDED_TBE_GRAPHS"
# The threads that start in these modules neither synchronize the device nor draw numbers on it.
_HARMLESS_MODULES = ("torch.utils.data._utils.pin_memory", "torch._inductor.", "sharded_tbe.")
_NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"
_ONE_CAPTURE = threading.Lock()
_POSTPONED: deque[Callable[[], object]] = deque()


class Graph(NamedTuple):
    """A captured function, and the tensors that each replay fills."""

    graph: Any
    result: Any

    def replay(self) -> Any:
        self.graph.replay()
        return self.result


def graph_setting() -> str:
    setting = os.environ.get(SETTING, "auto")
    check_choice(f"the environment variable {SETTING}", setting, Literal["auto", "always", "never"])
    return setting


def outside_captures(work: Callable[[], object]) -> None:
    """For a finalizer that waits for the device, which would break a capture that it fell into.

    During a capture on this thread, `work` is left for the next call.
    """
    _POSTPONED.append(work)
    while _POSTPONED and not is_capturing():
        _POSTPONED.popleft()()


def why_no_graphs() -> str | None:
    """What in the environment rules out every capture, if anything does."""
    if graph_setting() == "never":
        return f"{SETTING} is never"
    # A capture takes its memory from torch's caching allocator.
    return f"{_NO_CACHING} is set" if _NO_CACHING in os.environ else None


def thread_that_may_use_cuda() -> str | None:
    """The name of another thread that runs code which imports torch, or a pool's task."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    # A frame that held itself would keep every caller's variables until the next collection.
    del frames[threading.get_ident()]
    for ident, frame in frames.items():
        name = names.get(ident, str(ident))
        if not name.startswith("sharded-tbe") and _may_use_cuda(frame):
            return name
    return None


def _may_use_cuda(innermost: FrameType) -> bool:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    # The outermost frame that knows torch decides.
    for frame in reversed(frames):
        module = frame.f_globals.get("__name__", "")
        if module == "concurrent.futures.thread" and "work_queue" in frame.f_locals:
            # A pool's worker is harmless only while it has nothing to do.
            pool = frame.f_locals
            return "work_item" in pool or not pool["work_queue"].empty()
        if module.startswith(_HARMLESS_MODULES):
            return False
        if any(map(_is_of_torch, list(frame.f_globals.values()))):
            return True
    return False


def _is_of_torch(value: Any) -> bool:
    is_module = type(value) is type(torch)
    is_definition = type(value) in (type, type(_is_of_torch))
    origin = value.__name__ if is_module else value.__module__ if is_definition else None
    return isinstance(origin, str) and origin.partition(".")[0] == "torch"


def capture(work: Callable[[], Any], pool: Any = None, model_stream: Any = None) -> Graph:
    """Capture `work` on the current device. Any stream can replay it.

    `model_stream` is where other graphs may be replaying, and by default the current one.
    """
    # `torch.cuda.graph` would wait for the device and empty the allocator's cache.
    graph, stream = torch.cuda.CUDAGraph(), private_stream(torch.cuda.current_device())
    if model_stream is None:
        model_stream = torch.cuda.current_stream()
    # Collecting another graph would break the capture.
    with _ONE_CAPTURE, outside_inference_mode(), torch.cuda.stream(stream), collector_paused():
        pool = pool or torch.cuda.graph_pool_handle()
        # A capture begins by overwriting the seed that all graphs read for their random numbers.
        # That has to fall between two replays.
        stream.wait_stream(model_stream)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            _abandon(graph, pool)
            raise
        graph.capture_end()
        model_stream.wait_stream(stream)
        return Graph(graph, result)


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Unlike `torch.inference_mode(False)`, this does not turn gradients on."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End a capture whose work has failed, so that the device can be used as before."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has voided the capture, and torch still takes its allocator and its generator
            # to be in one. Another capture, which does end, resets the generator.
            stop_allocating_to_pool(pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
