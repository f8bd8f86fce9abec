"""Add an optimizer: a frozen dataclass and one update function, which serves CPU and GPU.

Run it with: python examples/custom_optimizer.py
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton.language as tl

from sharded_tbe import Table, TableBatchedEmbedding, optim


@dataclass(frozen=True, kw_only=True)
class RowwiseRMSprop(optim.Optimizer):
    """Divides a row's gradient by the root of a moving average of its mean square."""

    alpha: float = 0.9
    eps: float = 1e-8
    state: ClassVar[Any] = {"square_avg": "row"}  # or "element", for one value a weight

    @staticmethod
    def update(
        w: tl.tensor, g: tl.tensor, dim: tl.tensor, square_avg: tl.tensor,
        lr: float, alpha: float, eps: float,
    ) -> Any:  # fmt: skip
        # w and g are tiles of rows, padded with zeros past `dim`. The state comes next, and
        # then any of the fields, by name.
        square_avg = alpha * square_avg + (1 - alpha) * tl.sum(g * g, 1)[:, None] / dim
        return w - lr * g / (tl.sqrt(square_avg) + eps), square_avg


def main() -> None:
    torch.manual_seed(0)
    table = Table("item", rows=1000, dim=12, placement="cached")
    tbe = TableBatchedEmbedding([table], optimizer=RowwiseRMSprop(lr=0.02))
    targets = torch.rand(table.rows, table.dim, device=tbe.device)
    offsets = torch.arange(257, device=tbe.device)
    for step in range(301):
        indices = torch.randint(table.rows, (256,), device=tbe.device)
        loss = (tbe(indices, offsets) - targets[indices]).square().mean()
        loss.backward()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print("saved as", ", ".join(tbe.state_dict()))


if __name__ == "__main__":
    main()
