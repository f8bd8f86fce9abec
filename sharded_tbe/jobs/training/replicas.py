"""Keeps every rank's copy of the dense model the same.

DDP would do that from hooks in the backward pass, which a replayed CUDA graph does not run. It
would also reduce every batch of a step, and not just their sum.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_tbe.jobs.ranks import Ranks


def copy_from_first_rank(tensors: Sequence[Tensor]) -> None:
    _in_flat_buffers(tensors, lambda flat: dist.broadcast(flat, src=0))


def average_over_ranks(tensors: Sequence[Tensor]) -> None:
    _in_flat_buffers(tensors, lambda flat: dist.all_reduce(flat.div_(dist.get_world_size())))


def with_missing_gradients(
    tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], ranks: Ranks
) -> list[Tensor | None]:
    """The `gradients` of `tensors`, with zeros for each that only other ranks have.

    One that no rank has stays None, since zeros would still decay a weight and apply its momentum.
    The ranks agree on the CPU, so none waits for its device.
    """
    has_gradient = torch.tensor([each is not None for each in gradients], dtype=torch.uint8)
    on_any_rank = ranks.maximum(has_gradient).tolist()
    return [
        torch.zeros_like(tensor) if gradient is None and is_needed else gradient
        for tensor, gradient, is_needed in zip(tensors, gradients, on_any_rank, strict=True)
    ]


@torch.no_grad()
def _in_flat_buffers(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Change `tensors` in place, with one collective for each of their types."""
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype == dtype]
        flat = torch.cat([each.flatten() for each in alike])
        collective(flat)
        parts = flat.split([each.numel() for each in alike])
        torch._foreach_copy_(alike, [a.view_as(b) for a, b in zip(parts, alike, strict=True)])
