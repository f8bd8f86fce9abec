"""How ranks start a process group, and fail together, so that none is left waiting for another."""

import atexit
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The pause is taken in parts, so that a process that is suspended during one still has the rest.
_EXIT_PAUSES, _EXIT_PAUSE_SECONDS = 10, 0.01


def start_process_group(backend: str, **options: Any) -> None:
    """`dist.init_process_group`, for a process that must not be aborted as it exits."""
    dist.init_process_group(backend, **options)  # noqa: TID251
    atexit.unregister(_pause_for_gloo)
    atexit.register(_pause_for_gloo)


def _pause_for_gloo() -> None:
    """Let gloo's threads free the tensors of the last collective, before Python finalizes.

    They do that after the collective has returned, and need the GIL for it. A thread that asks for
    the GIL during finalization aborts the process. A barrier is one more such collective, and
    `destroy_process_group` joins no thread while a model still refers to the group.
    """
    for _ in range(_EXIT_PAUSES):
        time.sleep(_EXIT_PAUSE_SECONDS)


def is_first(group: dist.ProcessGroup | None) -> bool:
    return not dist.is_initialized() or dist.get_rank(group) == 0


def group_size(group: dist.ProcessGroup | None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def _alone(group: dist.ProcessGroup | None) -> bool:
    return group_size(group) == 1


def on_any_rank(flag: bool, group: dist.ProcessGroup | None) -> bool:
    """Whether any rank passed True. On NCCL this waits for the current device."""
    if _alone(group):
        return flag
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
    shared = torch.tensor(int(flag), device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group=group)
    return bool(shared)


def from_every_rank(value: T, group: dist.ProcessGroup | None) -> list[T]:
    """Each rank's `value`, in the order of the ranks."""
    if _alone(group):
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@contextmanager
def together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Run a block on every rank. If it fails on one, it fails on all.

    A rank that fails leaves the block early, so the block must hold no collective that it could
    then miss.
    """
    error = None
    try:
        yield
    except Exception as raised:
        error = raised
    if not _alone(group) and on_any_rank(error is not None, group):
        errors = from_every_rank(None if error is None else _for_other_ranks(error), group)
        if error is None:
            error = next(each for each in errors if each is not None)
    if error is not None:
        raise error


def on_first_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Run `work` on the group's first rank. Every rank returns its result, or raises its error."""
    with together(group):
        results: list[Any] = [work() if is_first(group) else None]
    if not _alone(group):
        dist.broadcast_object_list(results, group=group, group_src=0)
    return results[0]


def _for_other_ranks(error: Exception) -> Exception:
    """A copy of `error` that can be sent, and that says where it was raised."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # An exception of a user's own class may hold anything.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if len(copy.args) == 1:
        copy.args = (f"{copy.args[0]} (on rank {dist.get_rank()})",)
    else:
        copy.add_note(f"It was raised on rank {dist.get_rank()}.")
    return copy
