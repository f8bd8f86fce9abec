"""Finds values that are not finite, before they can take the place of good ones on the disk."""

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sharded_tbe.checkpoint import TableShard
from sharded_tbe.errors import InvalidValueError

CHUNK_VALUES = 2**24

# For each dense model, the names of the tensors that were not finite when it was built.
_ALLOWED: WeakKeyDictionary[nn.Module, frozenset[str]] = WeakKeyDictionary()


def diverged(finding: str) -> InvalidValueError:
    """The error that stops a job which has diverged."""
    return InvalidValueError(f"{finding}; try lower learning rates")


def check_tables(shards: Iterable[TableShard], step: int) -> None:
    for shard in shards:
        for name, values in {"weights": shard.weight, **shard.state}.items():
            if not _is_finite(values):
                raise _not_finite(f"the {name} of table {shard.name!r}", step)


def allow_initial_values(model: nn.Module) -> None:
    """Take what is not finite in a new model, such as a mask or padding, to be so on purpose."""
    _ALLOWED[model] = frozenset(_suspect_tensors(model))


def check_dense_model(model: nn.Module, step: int) -> None:
    for name in _suspect_tensors(model):
        if name not in _ALLOWED.get(model, ()):
            raise _not_finite(f"the dense model's {name}", step)


def check_optimizer(optimizer: torch.optim.Optimizer, step: int) -> None:
    for state in optimizer.state.values():
        for name, values in state.items():
            if isinstance(values, Tensor) and not _is_finite(values):
                raise _not_finite(f"the dense optimizer's {name}", step)


def _suspect_tensors(model: nn.Module) -> Iterator[str]:
    yield from (name for name, each in model.named_parameters() if not _is_finite(each))
    # A forward pass may put infinities into a buffer on purpose, as into an attention mask.
    yield from (name for name, each in model.named_buffers() if each.isnan().any())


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
