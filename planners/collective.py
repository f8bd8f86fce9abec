"""Planning once for all ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def on_first_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Run `work` on the group's first rank. Every rank returns its result, or raises its error."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return work()
    outcome: list[Any] = [None, None]
    if dist.get_rank(group) == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    first = dist.get_global_rank(group, 0) if group else 0
    dist.broadcast_object_list(outcome, first, group=group)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
