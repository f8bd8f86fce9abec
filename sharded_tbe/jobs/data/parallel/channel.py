"""Messages between a job and one of its own worker processes, with arrays in shared memory."""

import copyreg
import io
import mmap
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

# A smaller array travels inside the message.
MIN_SHARED_BYTES = 2**12
ALIGNMENT = 64


class SharedFile:
    """Memory that two processes map, and that grows as needed.

    It has no name, so it cannot outlive them, and the size of /dev/shm does not limit it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._bytes = np.empty(0, np.uint8)

    def view(self, size: int) -> np.ndarray:
        """At least its first `size` bytes."""
        if size > len(self._bytes):
            if os.fstat(self.descriptor).st_size < size:
                os.ftruncate(self.descriptor, 2 * size)  # Only pages that are used take memory.
            self._bytes = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return self._bytes

    def close(self) -> None:
        os.close(self.descriptor)
        self._bytes = np.empty(0, np.uint8)


class Channel(NamedTuple):
    """One end of a conversation, in which the two ends take turns."""

    connection: Connection
    outgoing: SharedFile
    incoming: SharedFile

    def send(self, message: object) -> None:
        arrays: list[np.ndarray] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if array.nbytes >= MIN_SHARED_BYTES:
                arrays.append(array)
            return array.nbytes < MIN_SHARED_BYTES

        rest = io.BytesIO()
        pickler = pickle.Pickler(rest, protocol=5, buffer_callback=is_inline)
        pickler.dispatch_table = copyreg.dispatch_table | {pa.RecordBatch: _reduce_batch}
        pickler.dump(message)
        spans, end = [], 0
        for array in arrays:
            spans.append(slice(end, end + array.nbytes))
            end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        shared = self.outgoing.view(end)
        for array, span in zip(arrays, spans, strict=True):
            shared[span] = array  # numpy lets other threads run while it copies.
        self.connection.send((rest.getvalue(), spans))

    def receive(self, *, borrow: bool) -> Any:
        """The next message. With `borrow`, its arrays are valid only until the next `send`."""
        rest, spans = self.connection.recv()
        shared = self.incoming.view(spans[-1].stop if spans else 0)
        buffers = [shared[span] if borrow else shared[span].copy() for span in spans]
        return pickle.loads(rest, buffers=buffers)

    def close(self) -> None:
        self.connection.close()
        self.outgoing.close()
        self.incoming.close()


def _reduce_batch(batch: pa.RecordBatch) -> tuple[Any, ...]:
    # Arrow's own pickling would send all of the buffers that a slice is a part of.
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return _read_batch, (np.frombuffer(sink.getvalue(), np.uint8),)


def _read_batch(stream: np.ndarray) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch()
