"""A GRU over a user's last items, on a cached, row-wise sharded `EmbeddingCollection`.

torchrun --nproc-per-node 2 examples/torchrec_sequence.py [CHECKPOINT_FOLDER]
"""

import os
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import CacheParams, ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from sharded_tbe import checkpoint, optim
from sharded_tbe.distributed import PrefetchPipeline, embedding_modules, get_sharders

ITEMS, DIM, HISTORY = 100_000, 16, 8
BATCH, STEPS = 128, 60


@dataclass
class Batch(Pipelineable):
    history: KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        parts = self.history, self.labels
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in parts))

    def record_stream(self, stream):
        self.history.record_stream(stream)
        self.labels.record_stream(stream)


def histories(seed):
    """Histories of any length, and a click whenever the latest item's id is even."""
    random = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        lengths = torch.randint(1, HISTORY + 1, (BATCH,), generator=random)
        items = (ITEMS ** torch.rand(int(lengths.sum()), generator=random) ** 2).long()
        latest = items[lengths.cumsum(0) - 1]
        yield Batch(KeyedJaggedTensor(["item"], items, lengths=lengths), (latest % 2 == 0).float())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(DIM, DIM, batch_first=True)
        self.score = nn.Linear(DIM, 1)

    def forward(self, history, labels):
        states, _ = self.gru(history.to_padded_dense(HISTORY))
        last = states[torch.arange(len(states), device=states.device), history.lengths() - 1]
        loss = nn.functional.binary_cross_entropy_with_logits(self.score(last)[:, 0], labels)
        return loss, loss.detach()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        table = EmbeddingConfig(ITEMS, DIM, "history", feature_names=["item"])
        self.tables = EmbeddingCollection([table], device=torch.device("meta"))
        self.encoder = Encoder()

    def forward(self, batch):
        return self.encoder(self.tables(batch.history)["item"], batch.labels)


def main(folder=None):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    model = Model()
    plan = construct_module_sharding_plan(
        model.tables,
        {"history": row_wise(compute_kernel="fused_uvm_caching")},
        device_type=device.type,
    )
    plan["history"].cache_params = CacheParams(load_factor=0.05)
    model = DistributedModelParallel(
        model,
        device=device,
        plan=ShardingPlan({"tables": plan}),
        sharders=get_sharders({"optimizer": optim.Adam(lr=0.03)}),
    )
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adam(dense, lr=0.01)

    pipeline = PrefetchPipeline(model, optimizer, device)
    batches = histories(seed=dist.get_rank())
    for step in range(1, STEPS + 1):
        loss = pipeline.progress(batches)
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            stats = embedding_modules(model)[0].cache_stats()
            misses = stats.unique_misses / stats.unique_ids
            print(f"step {step}: loss {loss:.4f} with {misses:.0%} of rows missed so far")
    if folder:
        checkpoint.save(folder, model, optimizer, extra={"step": STEPS})
    dist.destroy_process_group()
    time.sleep(0.1)  # A gloo thread that is still busy when Python exits aborts the process.


if __name__ == "__main__":
    main(*sys.argv[1:])
