"""An ordinary TorchRec program, with one line changed to use sharded-tbe.

torchrun --nproc-per-node 2 examples/torchrec_dlrm.py
"""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from sharded_tbe.distributed import get_sharders

ROWS = {"user": 200_000, "item": 50_000}
BATCH, STEPS = 256, 60


def clicks(seed):
    """Skewed ids, and a click whenever the item's id is even."""
    random = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        user, item = (
            (rows ** torch.rand(BATCH, generator=random)).long() for rows in ROWS.values()
        )
        ids = KeyedJaggedTensor(
            list(ROWS), torch.cat([user, item]), lengths=torch.ones(2 * BATCH, dtype=torch.int32)
        )
        yield Batch(torch.rand(BATCH, 4, generator=random), ids, (item % 2 == 0).long())


def main():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    configs = [
        EmbeddingBagConfig(rows, 16, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
    model = DistributedModelParallel(
        DLRMTrain(DLRM(tables, 4, [32, 16], [32, 1], dense_device=device)),
        device=device,
        sharders=get_sharders(),  # the one line
    )
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adam(parameters, lr=0.01),
    )
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])

    pipeline = TrainPipelineSparseDist(model, optimizer, device)
    batches = clicks(seed=dist.get_rank())
    for step in range(1, STEPS + 1):
        loss, _, _ = pipeline.progress(batches)
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step}: loss {loss:.4f}")
    dist.destroy_process_group()
    time.sleep(0.1)  # A gloo thread that is still busy when Python exits aborts the process.


if __name__ == "__main__":
    main()
