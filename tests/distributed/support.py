"""Small TorchRec models, plans and batches, and the unsharded model that is their oracle."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import (
    CacheParams,
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from sharded_tbe.distributed import get_sharders

KERNELS = {"hbm": "fused", "uvm": "fused_uvm", "cached": "fused_uvm_caching"}
LR = 0.1
SGD = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": LR}
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LR, "eps": 0.01}
ADAM = {"optimizer": EmbOptimType.ADAM, "learning_rate": LR, "eps": 0.01}


@dataclass
class World:
    rank: int
    devices: list
    folder: Path
    case: str = "case"

    @property
    def size(self):
        return len(self.devices)

    @property
    def device(self):
        return self.devices[self.rank]

    @property
    def cuda(self):
        return self.device.type == "cuda"

    def path(self, name):
        return self.folder / self.case / name


@dataclass(frozen=True)
class Spec:
    """A table and its place in the plan. `home` is the rank or host of a table that has one."""

    name: str
    sharding: str = "table_wise"
    placement: str = "hbm"
    rows: int = 37
    dim: int = 16
    features: tuple = ()
    pooling: str = "sum"
    home: int = 0
    data_type: DataType = DataType.FP32
    cache: CacheParams = dataclasses.field(default_factory=lambda: CacheParams(load_factor=0.3))

    @property
    def keys(self):
        return list(self.features or [f"f_{self.name}"])


def three(sharding, placements=tuple(KERNELS), **fields):
    """Three tables, by default one in each placement, and on different homes."""
    dim = 256 if sharding == "grid_shard" else 16
    return [
        Spec(name, sharding, placement, rows, **{"dim": dim, "home": home} | fields)
        for home, (name, rows, placement) in enumerate(
            zip("abc", (37, 64, 21), placements, strict=True)
        )
    ]


def sharding_of(world, spec):
    """A plan for one table, for two ranks a host."""
    if spec.sharding == "data_parallel":
        return ParameterSharding(spec.sharding, "dense", list(range(world.size)))
    everyone = list(range(world.size))
    hosts = [everyone[start : start + 2] for start in range(0, world.size, 2)]
    host = hosts[spec.home % len(hosts)]
    # For each block of columns, the ranks that share its rows.
    blocks = {
        "table_wise": [[spec.home % world.size]],
        "row_wise": [everyone],
        "column_wise": [[(spec.home + block) % world.size] for block in range(4)],
        "table_row_wise": [host],
        "table_column_wise": [[rank] for rank in host],
        "grid_shard": hosts,
    }[spec.sharding]
    width, shards = spec.dim // len(blocks), []
    for block, ranks in enumerate(blocks):
        height = -(-spec.rows // len(ranks))
        for index, rank in enumerate(ranks):
            start = min(index * height, spec.rows)
            size = [min(height, spec.rows - start), width]
            place = f"rank:{rank}/{world.devices[rank]}"
            shards.append(ShardMetadata([start, block * width], size, place))
    return ParameterSharding(
        spec.sharding,
        KERNELS.get(spec.placement, spec.placement),
        [rank for ranks in blocks for rank in ranks],
        EnumerableShardingSpec(shards),
        cache_params=spec.cache if spec.placement == "cached" else None,
    )


def plan_of(world, specs):
    tables = {spec.name: sharding_of(world, spec) for spec in specs}
    return ShardingPlan({"sparse": EmbeddingModuleShardingPlan(tables)})


def collection(specs, weighted=False, device="meta", **fields):
    sequence = specs[0].pooling == "none"
    configs = [
        (EmbeddingConfig if sequence else EmbeddingBagConfig)(
            spec.rows,
            spec.dim,
            spec.name,
            spec.data_type,
            spec.keys,
            **({} if sequence else {"pooling": PoolingType[spec.pooling.upper()]}),
            **fields,
        )
        for spec in specs
    ]
    if sequence:
        return EmbeddingCollection(configs, device=torch.device(device))
    return EmbeddingBagCollection(configs, is_weighted=weighted, device=torch.device(device))


class Head(nn.Module):
    """A loss in which every feature, and every column, has a gradient of its own."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, 256))

    def forward(self, embeddings):
        embeddings = embeddings[0] if isinstance(embeddings, tuple) else embeddings
        embeddings = embeddings.wait() if hasattr(embeddings, "wait") else embeddings
        if isinstance(embeddings, dict):
            outputs = {key: jagged.values() for key, jagged in embeddings.items()}
        else:
            outputs = embeddings.to_dict()
        loss = sum(
            (outputs[key] * self.scale[: outputs[key].size(1)] + number).sin().sum() / 8
            for number, key in enumerate(sorted(outputs))
        )
        return loss, {key: value.detach().cpu() for key, value in outputs.items()}


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head = sparse, Head()

    def forward(self, batch):
        return self.head(self.sparse(batch.features))


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


def batch_of(specs, seed, size=6, *, part=slice(None), weighted=False, variable=False):
    """`part` of `size` random samples.

    `variable` gives each feature its own batch size: `"alike"` on all ranks, or `"by_rank"`.
    """
    random = torch.Generator().manual_seed(seed)
    limits = {}
    for spec in specs:
        limits |= {key: min(spec.rows, limits.get(key, spec.rows)) for key in spec.keys}
    shift = seed // 100 if variable == "alike" else seed
    sizes = [1 + (shift + n) % size if variable else size for n in range(len(limits))]
    bags = [
        bag
        for rows, count in zip(limits.values(), sizes, strict=True)
        for bag in [
            torch.randint(rows, (length,), generator=random)
            for length in torch.randint(4, (count,), generator=random).tolist()
        ][part]
    ]
    values = torch.cat([torch.empty(0, dtype=torch.long), *bags])
    shape = {}
    if variable:
        inverse = torch.stack([torch.randint(count, (size,), generator=random) for count in sizes])
        shape = {
            "stride_per_key_per_rank": [[count] for count in sizes],
            "inverse_indices": (list(limits), inverse),
        }
    return Batch(
        KeyedJaggedTensor(
            keys=list(limits),
            values=values,
            weights=torch.rand(len(values), generator=random) + 0.5 if weighted else None,
            lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
            **shape,
        )
    )


def batches_of(world, specs, steps=3, size=6, rank=None, **kind):
    rank = world.rank if rank is None else rank
    size = size[rank] if isinstance(size, list) else size
    return [batch_of(specs, 100 * step + rank, size, **kind) for step in range(steps)]


def initial_weights(specs):
    kind = "embeddings" if specs[0].pooling == "none" else "embedding_bags"
    random = torch.Generator().manual_seed(0)
    return {"head.scale": Head().scale.detach()} | {
        f"sparse.{kind}.{spec.name}.weight": torch.rand(spec.rows, spec.dim, generator=random) - 0.5
        for spec in specs
    }


def stock_sharders(fused_params, **arguments):
    fused_params = fused_params | {"uvm_host_mapped": True}
    dedup = arguments.pop("use_index_dedup", False)
    return [
        EmbeddingBagCollectionSharder(dict(fused_params), **arguments),
        EmbeddingCollectionSharder(dict(fused_params), use_index_dedup=dedup, **arguments),
    ]


class Run:
    """A sharded model with its optimizer, from `initial_weights`."""

    def __init__(
        self,
        world,
        specs,
        fused_params=ADAGRAD,
        *,
        sharders=get_sharders,
        sparse=None,
        dense=torch.optim.SGD,
        weighted=False,
        load=True,
        env=None,
        **options,
    ):
        self.world = world
        self.model = DistributedModelParallel(
            Model(collection(specs, weighted) if sparse is None else sparse),
            env=env,
            device=world.device,
            plan=plan_of(world, specs),
            sharders=sharders(fused_params, **options),
        )
        if load:
            weights = {k: v.to(world.device) for k, v in initial_weights(specs).items()}
            assert not any(self.model.load_state_dict(weights))
        parameters = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.dense = KeyedOptimizerWrapper(parameters, lambda params: dense(params, lr=LR))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, self.dense])

    def train(self, batches):
        outputs = []
        for batch in batches:
            self.optimizer.zero_grad()
            loss, output = self.model(batch.to(self.world.device))
            loss.backward()
            self.optimizer.step()
            outputs.append(output)
        return outputs

    def weights(self):
        return local_parts(self.model.state_dict())

    def fused_state(self):
        state = self.model.fused_optimizer.state_dict()["state"]
        return local_parts({f"{p}/{k}": v for p, named in state.items() for k, v in named.items()})


def stock_run(world, specs, fused_params=ADAGRAD, **arguments):
    specs = [dataclasses.replace(spec, placement="hbm") for spec in specs]
    return Run(world, specs, fused_params, sharders=stock_sharders, **arguments)


def local_parts(state):
    """Copies of this rank's parts of a state dict, by key and offsets."""
    parts = {}
    for key, value in state.items():
        if isinstance(value, ShardedTensor):
            for shard in value.local_shards():
                parts[key, tuple(shard.metadata.shard_offsets)] = shard.tensor
        elif isinstance(value, DTensor):  # 2D parallelism gives these.
            local = value.to_local()
            for offsets, shard in zip(local.local_offsets(), local.local_shards(), strict=False):
                parts[key, tuple(offsets)] = shard
        else:
            parts[key, (0,) * value.dim()] = value
    return {key: part.detach().to("cpu", copy=True) for key, part in parts.items()}


def assert_close(actual, expected, tolerance=2e-5):
    if tolerance and torch.cuda.is_available():
        tolerance = max(tolerance, 2e-5)  # there FBGEMM hands a bag's ids to ranks in any order
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_parts_of(parts, whole, tolerance=2e-5):
    expected = {
        (key, at): whole[key][tuple(slice(a, a + n) for a, n in zip(at, part.shape, strict=True))]
        for (key, at), part in parts.items()
    }
    assert_close(parts, expected, tolerance)


def train_unsharded(world, specs, weighted=False, **kind):
    """Plain torch with SGD on the mean of the ranks' losses: this rank's outputs, and weights."""
    model = Model(collection(specs, weighted, "cpu"))
    model.load_state_dict(initial_weights(specs))
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    outputs = []
    ranks = [batches_of(world, specs, rank=r, weighted=weighted, **kind) for r in range(world.size)]
    for batches in zip(*ranks, strict=True):
        optimizer.zero_grad()
        for rank, batch in enumerate(batches):
            # An unsharded collection fails on an empty batch.
            output = {key: torch.empty(0, spec.dim) for spec in specs for key in spec.keys}
            if batch.features.stride():
                loss, output = model(batch)
                (loss / world.size).backward()
            if rank == world.rank:
                outputs.append(output)
        optimizer.step()
    return outputs, model.state_dict()
