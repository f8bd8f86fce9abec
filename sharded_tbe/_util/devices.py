"""Which device a module's `device` argument means, and how to work on it."""

from contextlib import AbstractContextManager, nullcontext

import torch

from sharded_tbe.errors import InvalidValueError

Device = torch.device | str | int | None


def resolve_device(device: Device) -> torch.device:
    """The CPU, meta, or a GPU with its index. None is torch's default, or a GPU if there is one."""
    if device is None:
        device = torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = "cuda"
    try:
        device = torch.device(device)
    except RuntimeError:
        raise InvalidValueError(f"device must be cpu, cuda or cuda:N, not {device!r}") from None
    if device.type not in ("cpu", "cuda", "meta"):
        raise InvalidValueError(f"device must be cpu, cuda or meta, not {device}")
    if device.type != "cuda":
        return torch.device(device.type)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        found = f"only {count}" if count else "no CUDA device"
        raise InvalidValueError(f"device is {device}, but torch finds {found}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current one for a while, if it is a GPU of this machine."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.device(device)
    return nullcontext()
