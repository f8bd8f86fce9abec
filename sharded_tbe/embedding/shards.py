"""A piece of an embedding table, described in the same way whatever holds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from sharded_tbe.embedding.module import TableBatchedEmbedding

__all__ = ["TableShard"]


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


def module_shards(
    module: TableBatchedEmbedding, places: Sequence[tuple[str, int, int, int, int]] | None = None
) -> Iterator[TableShard]:
    """The module's tables, each at its (name, rows, dim, row offset, column offset) if given."""

    def set_step(step: int) -> None:
        module.step = step

    places = places or [(t.name, t.rows, t.dim, 0, 0) for t in module.tables]
    fused = module.optimizer is not None
    views = zip(places, module.split_embedding_weights(), module.get_optimizer_state(), strict=True)
    for (name, rows, dim, row, column), weight, state in views:
        yield TableShard(
            name=name,
            rows=rows,
            dim=dim,
            weight=weight.detach(),
            row_offset=row,
            column_offset=column,
            state=state,
            step=module.step if fused else None,
            set_step=set_step if fused else None,
        )


def check_window_closed(module: TableBatchedEmbedding) -> None:
    """Raise if `module` holds gradients that a checkpoint would lose."""
    if module.pending_gradients:
        raise ValueError(
            f"table {module.tables[0].name!r} holds the gradients of {module.pending_gradients} "
            "micro-batches: finish the accumulation window or call apply_gradients() first"
        )


def drop_window(module: TableBatchedEmbedding) -> None:
    """Ready `module` for a load through its views: held gradients belong to the old weights."""
    module.load_state_dict({}, strict=False)
