"""A TorchRec program whose dense model replays from CUDA graphs, above a prefetched cache.

torchrun --nproc-per-node 1 examples/torchrec_graphed.py

The tables stay outside the graphs, so a batch may have any number of ids. Only its number of rows
is fixed. Without a GPU the same program runs eagerly.
"""

import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from sharded_tbe import optim
from sharded_tbe.distributed import PrefetchPipeline, get_sharders

ROWS = {"user": 200_000, "history": 50_000}
DIM, DENSE_INPUTS, BATCH, STEPS = 16, 4, 256, 60


class Tower(nn.Module):
    """Everything above the tables, with the loss. It takes and returns only tensors."""

    def __init__(self):
        super().__init__()
        width = DENSE_INPUTS + DIM * len(ROWS)
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense, pooled, labels):
        logits = self.layers(torch.cat([dense, pooled], 1)).flatten()
        return F.binary_cross_entropy_with_logits(logits, labels)


class Model(nn.Module):
    """The sharded tables and the tower."""

    def __init__(self, tower):
        super().__init__()
        configs = [
            EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.tower = tower

    def forward(self, batch):
        pooled = self.tables(batch.sparse_features).values()
        loss = self.tower(batch.dense_features, pooled, batch.labels)
        return loss, loss.detach()


def graphed(tower, device):
    """Capture the tower's forward and backward passes. Do this before DDP wraps it."""
    dense = torch.zeros(BATCH, DENSE_INPUTS, device=device)
    pooled = torch.zeros(BATCH, DIM * len(ROWS), device=device, requires_grad=True)
    labels = torch.zeros(BATCH, device=device)
    return torch.cuda.make_graphed_callables(tower, (dense, pooled, labels))


def clicks(seed):
    """Skewed ids, histories of any length, and a click whenever the user's id is even."""
    random = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        lengths = torch.cat([torch.ones(BATCH), 9 * torch.rand(BATCH, generator=random)]).int()
        users, history = (
            (rows ** torch.rand(int(count), generator=random) ** 2).long()
            for rows, count in zip(ROWS.values(), lengths.view(2, -1).sum(1), strict=True)
        )
        ids = KeyedJaggedTensor(list(ROWS), torch.cat([users, history]), lengths=lengths)
        yield Batch(torch.rand(BATCH, DENSE_INPUTS, generator=random), ids, 1.0 - users % 2)


def main():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    tower = Tower().to(device)
    if device.type == "cuda":
        tower = graphed(tower, device)

    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = Model(tower)
    cached = {name: table_wise(rank=0, compute_kernel="fused_uvm_caching") for name in ROWS}
    plan = construct_module_sharding_plan(model.tables, cached, device_type=device.type)
    model = DistributedModelParallel(
        model,
        device=device,
        plan=ShardingPlan({"tables": plan}),
        sharders=get_sharders({"optimizer": optim.RowwiseAdagrad(0.1)}),
    )
    optimizer = torch.optim.Adam(tower.parameters(), lr=0.01, fused=True)

    pipeline = PrefetchPipeline(model, optimizer, device)
    batches = clicks(seed=dist.get_rank())
    for step in range(1, STEPS + 1):
        loss = pipeline.progress(batches)
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step}: loss {loss:.4f}")
    dist.destroy_process_group()
    time.sleep(0.1)  # A gloo thread that is still busy when Python exits aborts the process.


if __name__ == "__main__":
    main()
