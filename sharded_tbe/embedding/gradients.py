"""Gradients summed by row, for accumulation and for `torch.optim`.

Their number of rows is needed on the host, so unlike a fused step these wait for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sharded_tbe.kernels import Kernels
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.kernels.lookup.backward import Sums
from sharded_tbe.kernels.lookup.prepare import Prepared, Uses
from sharded_tbe.kernels.rows import Store


class RowGradients(NamedTuple):
    keys: torch.Tensor  # distinct and sorted
    values: torch.Tensor  # [keys, max_dim]

    def plus(self, other: "RowGradients") -> "RowGradients":
        keys, lines = torch.cat([self.keys, other.keys]).unique(return_inverse=True)
        values = self.values.new_zeros(len(keys), self.values.shape[1])
        values[lines[: len(self.keys)]] = self.values
        values.index_add_(0, lines[len(self.keys) :], other.values)  # one add a line, so in order
        return RowGradients(keys, values)

    def as_uses(self, layout: Layout) -> Uses:
        """A batch that uses each row once, and whose output's gradient is `values`."""
        lines = torch.arange(len(self.keys), device=self.keys.device)
        return Uses(self.keys, lines * (layout.max_dim // layout.vector))

    def sparse(self, layout: Layout, weights: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """A gradient for each of the user's tables, on its device and in its type."""
        gradients: list[torch.Tensor | None] = [None] * len(weights)
        for place, span in layout.split(self.keys):
            table = weights[place.number]
            if table.requires_grad:
                gradients[place.number] = torch.sparse_coo_tensor(
                    (self.keys[span].long() - place.key)[None].to(table.device),
                    self.values[span, : place.dim].to(table).contiguous(),
                    table.shape,
                    is_coalesced=True,
                    check_invariants=False,
                )
        return gradients


def sum_by_row(
    kernels: Kernels, rows: Store, batch: Prepared, grad: torch.Tensor, scales: torch.Tensor | None
) -> RowGradients:
    layout = rows.layout
    keys, ranks = batch.keys.unique_consecutive(return_inverse=True)
    keys = keys[keys < layout.trained_rows]
    values = grad.new_zeros(len(keys), layout.max_dim, dtype=torch.float32)
    if len(keys):
        kernels.backward(rows, batch, grad, scales, Sums(values, ranks, layout.max_dim))
    return RowGradients(keys, values)
