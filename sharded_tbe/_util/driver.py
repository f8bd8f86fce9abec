"""The two calls of the CUDA driver that torch does not offer."""

import ctypes
from functools import cache

import torch

_NON_BLOCKING = 1  # The flag of a stream that does not wait for the default one.


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, call: str) -> None:
    if status:
        raise RuntimeError(f"{call} failed with CUDA error {status}")


@cache
def private_stream(device_index: int) -> torch.cuda.Stream:
    """A stream of the current device that is not from torch's pool, which NCCL and users share."""
    handle = ctypes.c_void_p()
    _check(_driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING), "cuStreamCreate")
    return torch.cuda.ExternalStream(handle.value, device_index)


def device_address(host_address: int) -> int:
    """The address at which the current device sees some registered host memory."""
    address = ctypes.c_uint64()
    status = _driver().cuMemHostGetDevicePointer_v2(
        ctypes.byref(address), ctypes.c_void_p(host_address), 0
    )
    _check(status, "cuMemHostGetDevicePointer")
    return address.value
