"""Run under torchrun: a planned model trains as the unsharded one does, on ours and stock."""

import copy

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from planners import Constraint, DoesNotFitError, Hardware
from planners.torchrec import ShardingPlanner
from sharded_tbe._util.ranks import start_process_group
from sharded_tbe.distributed import embedding_modules, get_sharders
from sharded_tbe.distributed.pipeline import default_prefetch
from tests.planners.torchrec.test_planner import bags

start_process_group("gloo")
hardware = Hardware(hbm="1GiB", host="1GiB", ranks=2, device="cpu")
shardings = {"a": "row_wise", "b": "column_wise", "c": "table_wise", "d": "data_parallel"}
places = {"a": {"cache_fraction": 0.25}, "b": {"placement": "uvm", "ranks": (1, 0)}}
torch.manual_seed(0)
plain = bags({"a": 1001, "b": 300, "c": 50, "d": 7}, 64, "cpu")
torch.manual_seed(dist.get_rank())
features = KeyedJaggedTensor(list("abcd"), torch.randint(7, (32,)), lengths=torch.full((16,), 2))
for ours in (True, False):
    sharders = get_sharders() if ours else [EmbeddingBagCollectionSharder()]
    pins = {
        n: Constraint(sharding=s, **places.get(n, {}) if ours else {}) for n, s in shardings.items()
    }
    planner = ShardingPlanner(hardware, 4, constraints=pins, prefetch=3)
    model = copy.deepcopy(plain)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    for name, target in model.state_dict().items():
        source = plain.state_dict()[name]
        for shard in getattr(target, "local_shards", list)():
            (row, column), (rows, columns) = (
                shard.metadata.shard_offsets,
                shard.metadata.shard_sizes,
            )
            shard.tensor.copy_(source[row : row + rows, column : column + columns])
        if type(target) is torch.Tensor:
            target.copy_(source)
    output = model.module["bags"](features).wait().to_dict()
    torch.testing.assert_close(output, plain["bags"](features).to_dict())
    if ours:
        memory = [module.memory() for module in embedding_modules(model)]
        predicted = planner.last_plan.ranks[dist.get_rank()]
        assert sum(m.cache_slots for m in memory) == predicted.cache_slots > 0
        assert sum(m.host_bytes for m in memory) == predicted.host_bytes
        assert default_prefetch(model) == 3

with pytest.raises(DoesNotFitError):  # on every rank, so that none waits
    ShardingPlanner(Hardware(hbm=1, host=1, ranks=2)).collective_plan(plain, get_sharders())
dist.destroy_process_group()
