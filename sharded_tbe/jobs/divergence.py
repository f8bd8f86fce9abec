"""Finds values that are not finite, before they can take the place of good ones on the disk."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sharded_tbe.checkpoint import TableShard
from sharded_tbe.errors import InvalidValueError

CHUNK_VALUES = 2**24


def diverged(finding: str) -> InvalidValueError:
    """The error that stops a job which has diverged."""
    return InvalidValueError(f"{finding}; try lower learning rates")


def check_tables(shards: Iterable[TableShard], step: int) -> None:
    for shard in shards:
        for name, values in {"weights": shard.weight, **shard.state}.items():
            if not _is_finite(values):
                raise _not_finite(f"the {name} of table {shard.name!r}", step)


def check_dense_model(model: nn.Module, step: int) -> None:
    for name, parameter in model.named_parameters():
        if not _is_finite(parameter):
            raise _not_finite(f"the dense model's {name}", step)
    # A buffer such as an attention mask may hold infinities on purpose.
    for name, buffer in model.named_buffers():
        if buffer.isnan().any():
            raise _not_finite(f"the dense model's {name}", step)


def check_optimizer(optimizer: torch.optim.Optimizer, step: int) -> None:
    for state in optimizer.state.values():
        for name, values in state.items():
            if isinstance(values, Tensor) and not _is_finite(values):
                raise _not_finite(f"the dense optimizer's {name}", step)


def _not_finite(what: str, step: int) -> InvalidValueError:
    return diverged(f"a value in {what} is not finite at step {step:,}")


def _is_finite(values: Tensor) -> bool:
    if not values.is_floating_point() or values.numel() == 0:
        return True
    values = torch.atleast_1d(values.detach())
    chunk_rows = max(1, CHUNK_VALUES * len(values) // values.numel())
    # Unlike `isfinite`, this needs no mask as large as the chunk. A NaN becomes both extremes.
    extremes = [torch.stack(torch.aminmax(chunk)) for chunk in values.split(chunk_rows)]
    return bool(torch.cat(extremes).isfinite().all())
