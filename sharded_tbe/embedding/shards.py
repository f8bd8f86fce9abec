"""A piece of an embedding table, described in the same way whatever holds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from sharded_tbe.embedding.module import TableBatchedEmbedding
from sharded_tbe.errors import InvalidStateError


@dataclass(frozen=True)
class TableShard:
    """The block at `row_offset`, `column_offset` of the `rows` by `dim` table `name`.

    `weight` and the tensors of `state` (the fused optimizer's) are writable views, valid until
    the next lookup. `step` counts the fused optimizer's updates; without one it is None.
    """

    name: str
    rows: int
    dim: int
    weight: torch.Tensor
    row_offset: int = 0
    column_offset: int = 0
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    step: int | None = None
    set_step: Callable[[int], None] | None = field(default=None, repr=False)
    # What `read_rows` calls, for a shard whose newest rows may be in a cache.
    reader: Callable[[torch.Tensor], torch.Tensor] | None = field(default=None, repr=False)

    def read_rows(self, ids: torch.Tensor) -> torch.Tensor:
        """A copy of these rows, counted from the shard's first. This is right after lookups too."""
        return self.weight[ids.to(self.weight.device)] if self.reader is None else self.reader(ids)


class ShardPosition(NamedTuple):
    """Where a shard lies in its table. These are the fields of `TableShard` of the same names."""

    name: str
    rows: int
    dim: int
    row_offset: int = 0
    column_offset: int = 0


def module_shards(
    module: TableBatchedEmbedding, positions: Sequence[ShardPosition] | None = None
) -> Iterator[TableShard]:
    """The module's tables: each whole, or as the shard at its entry of `positions`."""
    tables, fused = module.tables, module.optimizer is not None
    positions = positions or [ShardPosition(table.name, table.rows, table.dim) for table in tables]
    weights, states = module.split_embedding_weights(), module.get_optimizer_state()
    for table, position, weight, state in zip(tables, positions, weights, states, strict=True):
        yield TableShard(
            **position._asdict(),
            weight=weight.detach(),
            state=state,
            step=module.step if fused else None,
            set_step=partial(setattr, module, "step") if fused else None,
            reader=partial(module.read_rows, table.name),
        )


def check_window_closed(module: TableBatchedEmbedding) -> None:
    """Raise if `module` holds gradients that a checkpoint would lose."""
    if module.pending_gradients:
        raise InvalidStateError(
            f"table {module.tables[0].name!r} holds the gradients of {module.pending_gradients} "
            "micro-batches: finish the accumulation window or call apply_gradients() first"
        )


def drop_window(module: TableBatchedEmbedding) -> None:
    """Ready `module` for a load through its views: what it has gathered is of the old weights."""
    module._updates.drop_held()
    module._updates.summary = None
