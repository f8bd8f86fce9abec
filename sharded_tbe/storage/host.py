"""Host memory for tables: pinned and device-mapped beside a GPU, a mapped file on the CPU."""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import torch

from sharded_tbe._util.driver import device_address
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import PAGE_BYTES
from sharded_tbe.storage.capture import outside_captures

_PORTABLE_AND_MAPPED = 3  # The flags of cudaHostRegister.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000  # Linux's flags, which Python's mmap lacks.
_OWN_MAPPING_BYTES = 32 << 20  # From this size on, malloc maps fresh pages for a block.


def with_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages under a large CPU tensor that is not written yet.

    With small pages the first write is several times slower, and most reads of a random row miss
    the TLB.
    """
    if fresh.is_cpu and fresh.nbytes >= _OWN_MAPPING_BYTES:
        first = ctypes.c_void_p(fresh.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first, ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


class HostMemory:
    """Hands out zeroed buffers. They are unpinned with this object, and freed with their views."""

    def __init__(self, device: torch.device, folder: str | os.PathLike[str] | None) -> None:
        self.device = device
        self.folder = folder
        self._mapped_files: dict[torch.Tensor, int] = {}  # Each with its descriptor.
        # How often the files were used: by this process, and by the one that they belong to.
        self._uses = 0
        self._owners_uses = _shared_counter()

    def zeros(self, elements: int, dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(elements, dtype=dtype, device="meta")
        size = elements * dtype.itemsize
        raw = self._pinned(size) if self.device.type == "cuda" else self._file(size)
        return raw.view(dtype)

    @property
    def has_files(self) -> bool:
        return bool(self._mapped_files)

    def note_use(self) -> None:
        self._uses += 1
        self._owners_uses[0] = self._uses

    def protect_parent(self) -> None:
        """In a new child, keep all writes out of the parent's files. This copies nothing."""
        for raw, descriptor in self._mapped_files.items():
            _map_over(raw, descriptor, mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def unshare(self) -> bool:
        """In a forked child, put copies of the parent's files in their places.

        Returns whether they are still as they were at the fork.
        """
        for raw in list(self._mapped_files):
            with self._new_file(len(raw)) as file:
                file.write(raw.numpy().data)
                file.flush()
                _map_over(raw, file.fileno(), mmap.MAP_SHARED)
                self._keep(raw, file)
        is_as_forked = self._owners_uses[0] == self._uses
        self._owners_uses = _shared_counter()
        return is_as_forked

    def _file(self, size: int) -> torch.Tensor:
        with self._new_file(size) as file:
            raw = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
            self._keep(raw, file)
        return raw

    def _keep(self, raw: torch.Tensor, file: IO[bytes]) -> None:
        self._mapped_files[raw] = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._mapped_files[raw])

    @contextmanager
    def _new_file(self, size: int) -> Iterator[IO[bytes]]:
        # The file has no name, so it goes with the process. Reserving its blocks turns a full
        # disk into an error here, not a SIGBUS in mid-run.
        with tempfile.TemporaryFile(dir=self.folder) as file:
            disk = os.fstatvfs(file.fileno())
            if size > disk.f_bavail * disk.f_frsize:  # Trying would fill the disk first.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(file.fileno(), 0, size)
            yield file

    def _pinned(self, size: int) -> torch.Tensor:
        # cudaHostAlloc faults pages in one by one under a driver lock that other processes need.
        # Faulting huge pages in first, on all threads, leaves the driver only the mapping.
        memory = mmap.mmap(-1, size + PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        # Otherwise, forking a data loader would copy every pinned page.
        memory.madvise(mmap.MADV_DONTFORK)
        skipped = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % PAGE_BYTES
        raw = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=skipped)
        raw[:: mmap.PAGESIZE] = 0
        with torch.cuda.device(self.device):
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(
                runtime.cudaHostRegister(raw.data_ptr(), size, _PORTABLE_AND_MAPPED)
            )
            weakref.finalize(self, _unpin, raw, self.device, os.getpid()).atexit = False
            if device_address(raw.data_ptr()) != raw.data_ptr():
                raise InvalidValueError(
                    f"{self.device} cannot use pinned host memory at the host's own addresses, as "
                    "is usual under WSL2. Here tables can only have the placement 'hbm'"
                )
        return raw


def _unpin(raw: torch.Tensor, device: torch.device, owner: int) -> None:
    def unpin() -> None:
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(raw.data_ptr())

    if os.getpid() == owner:  # A forked child has neither the memory nor CUDA.
        outside_captures(unpin)


def _shared_counter() -> memoryview:
    return memoryview(mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_SHARED)).cast("q")


def _map_over(raw: torch.Tensor, descriptor: int, flags: int) -> None:
    """Map a file at the address of `raw`, so that all views of that show the file."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    address = libc.mmap(
        ctypes.c_void_p(raw.data_ptr()),
        ctypes.c_size_t(len(raw)),
        mmap.PROT_READ | mmap.PROT_WRITE,
        flags | _MAP_FIXED,
        descriptor,
        ctypes.c_long(0),
    )
    if address != raw.data_ptr():
        raise OSError(ctypes.get_errno(), "cannot map a forked process's copy of its tables")
