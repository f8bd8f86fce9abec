"""Train TableBatchedEmbedding on its own, with all three placements and prefetching.

Runs on the GPU if there is one: python examples/standalone.py
"""

import torch
import torch.nn.functional as F

from sharded_tbe import Table, TableBatchedEmbedding, optim

BATCH, STEPS = 512, 200
TABLES = [
    Table("user", rows=200_000, dim=32, placement="cached", cache_fraction=0.05),
    Table("item", rows=50_000, dim=16, placement="uvm"),
    Table("city", rows=700, dim=10),
]


def make_batch(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One skewed id a table for each example. It is a click if most of them are odd."""
    ids = torch.stack([(table.rows ** torch.rand(BATCH)).long() - 1 for table in TABLES])
    labels = (ids % 2).sum(0) >= 2
    # Ids go feature by feature, and bag i holds indices[offsets[i] : offsets[i + 1]].
    indices, offsets = ids.flatten(), torch.arange(len(TABLES) * BATCH + 1)
    return indices.to(device), offsets.to(device), labels.float().to(device)


def main() -> None:
    torch.manual_seed(0)
    tbe = TableBatchedEmbedding(TABLES, optimizer=optim.RowwiseAdagrad(lr=0.1))
    head = torch.nn.Linear(sum(table.dim for table in TABLES), 1, device=tbe.device)
    dense_optimizer = torch.optim.Adam(head.parameters(), lr=0.01)

    following = make_batch(tbe.device)
    for step in range(STEPS + 1):
        (indices, offsets, labels), following = following, make_batch(tbe.device)
        tbe.prefetch(*following[:2])  # the next batch's rows move while this one trains
        logits = head(tbe(indices, offsets)).squeeze(1)
        loss = F.binary_cross_entropy_with_logits(logits, labels)
        dense_optimizer.zero_grad()
        loss.backward()  # also updates the rows that the batch used
        dense_optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    for name, stats in tbe.cache_stats().tables.items():
        print(f"{name}: {stats.unique_misses / stats.unique_ids:.0%} of distinct rows missed")


if __name__ == "__main__":
    main()
