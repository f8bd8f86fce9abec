"""Host memory for tables: pinned and device-mapped beside a GPU, a mapped file on the CPU."""

import errno
import mmap
import os
import tempfile
import weakref

import torch

from sharded_tbe.kernels.tiles import PAGE_BYTES

_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class HostMemory:
    """Hands out zeroed buffers. They are unpinned with this object, and freed with their views."""

    def __init__(self, device: torch.device, folder: str | os.PathLike[str] | None) -> None:
        self.device, self.folder = device, folder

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
        memory.madvise(mmap.MADV_DONTFORK)  # or forking a data loader would copy pinned pages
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
