"""Replays a dense model's inference from CUDA graphs, one for each of a few batch sizes."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharded_tbe.storage.capture import (
    Graph,
    capture,
    graph_setting,
    thread_that_may_use_cuda,
    why_no_graphs,
)

# A batch is padded to the next of these. The steps shrink where padding starts to cost time, and
# the launches of a still larger batch hide behind its own kernels.
BATCH_SIZES = (16, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096)
# The graphs keep their inputs and activations for good, so wide models stop at smaller batches.
MAX_POOLED_VALUES = 2**24


def why_not_capture() -> str | None:
    """What rules out a capture at this moment, if anything does."""
    if reason := why_no_graphs():
        return reason
    if graph_setting() == "auto" and (thread := thread_that_may_use_cuda()):
        return f"the thread {thread!r} may be using CUDA, which a capture would disturb"
    return None


class _Buffers(NamedTuple):
    """The memory that the graphs read and write, with a row for each row of a batch."""

    host_dense: Tensor  # Pinned.
    dense: Tensor
    pooled: Tensor
    output: Tensor
    host_output: Tensor  # Pinned.

    def first(self, rows: int) -> "_Buffers":
        return _Buffers(*(tensor[:rows] for tensor in self))


class _PaddedBatch(NamedTuple):
    """The graph of one batch size, and its part of the buffers."""

    graph: Graph
    buffers: _Buffers


class ModelGraphs:
    """`function(dense, pooled)`, which gives one number for each row from that row alone.

    So the padding needs no clearing: it holds whatever an earlier batch left there.
    """

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        dense_inputs: int,
        pooled_width: int,
        device: torch.device,
    ) -> None:
        limit = max(MAX_POOLED_VALUES // pooled_width, BATCH_SIZES[0])
        self._sizes = [size for size in BATCH_SIZES if size <= limit]
        self.max_rows = rows = self._sizes[-1]
        on_gpu = partial(torch.zeros, dtype=torch.float32, device=device)
        pinned = partial(torch.zeros, dtype=torch.float32, device="cpu", pin_memory=True)
        self._batches: dict[int, _PaddedBatch] = {}
        with torch.cuda.device(device):
            buffers = _Buffers(
                host_dense=pinned(rows, dense_inputs),
                dense=on_gpu(rows, dense_inputs),
                pooled=on_gpu(rows, pooled_width),
                output=on_gpu(rows),
                host_output=pinned(rows),
            )
            # The largest goes first, so that the others reuse its memory in the shared pool.
            pool = torch.cuda.graph_pool_handle()
            for size in reversed(self._sizes):
                part = buffers.first(size)
                work = partial(_fill_output, function, part)
                work()  # cuBLAS cannot set itself up inside a capture.
                self._batches[size] = _PaddedBatch(capture(work, pool), part)
            torch.cuda.current_stream().synchronize()
        self._host_dense = buffers.host_dense.numpy()
        self._host_output = buffers.host_output.numpy()

    def run(self, dense: np.ndarray, pooled: Tensor) -> np.ndarray:
        """The function's values for up to `max_rows` rows. The GPU must be the current device."""
        rows = len(dense)
        graph, buffers = self._batches[self._sizes[bisect.bisect_left(self._sizes, rows)]]
        self._host_dense[:rows] = dense
        buffers.dense.copy_(buffers.host_dense, non_blocking=True)
        buffers.pooled[:rows].copy_(pooled)
        graph.replay()
        buffers.host_output.copy_(buffers.output)  # This is the one wait for the device.
        return self._host_output[:rows].copy()


def _fill_output(function: Callable[[Tensor, Tensor], Tensor], buffers: _Buffers) -> None:
    with torch.no_grad():
        buffers.output.copy_(function(buffers.dense, buffers.pooled))
