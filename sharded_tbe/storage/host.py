"""Host memory for tables: pinned and device-mapped beside a GPU, a mapped file on the CPU."""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref

import torch

from sharded_tbe.sizing import PAGE_BYTES

_PORTABLE_AND_MAPPED = 3  # The flags of cudaHostRegister.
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

    def zeros(self, elements: int, dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(elements, dtype=dtype, device="meta")
        size = elements * dtype.itemsize
        raw = self._pinned(size) if self.device.type == "cuda" else self._file(size)
        return raw.view(dtype)

    def _file(self, size: int) -> torch.Tensor:
        # The file has no name, so it goes with the process. Reserving its blocks turns a full
        # disk into an error here, not a SIGBUS in mid-run.
        with tempfile.TemporaryFile(dir=self.folder) as file:
            disk = os.fstatvfs(file.fileno())
            if size > disk.f_bavail * disk.f_frsize:  # Trying would fill the disk first.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(file.fileno(), 0, size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)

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
        weakref.finalize(self, _unpin, raw, self.device).atexit = False
        return raw


def _unpin(raw: torch.Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(raw.data_ptr())
