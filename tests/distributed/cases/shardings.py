"""Every sharding type and placement, against stock TorchRec and against plain torch."""

from dataclasses import replace
from itertools import product

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec import DataType
from torchrec.distributed.types import CacheParams

from sharded_tbe.distributed import embedding_modules
from tests.distributed.cases.registry import GLOO, NCCL, case
from tests.distributed.support import (
    ADAGRAD,
    ADAM,
    KERNELS,
    SGD,
    Run,
    Spec,
    assert_close,
    assert_parts_of,
    batches_of,
    stock_run,
    three,
    train_unsharded,
)

FLAT = ("table_wise", "row_wise", "column_wise")
BY_HOST = ("table_row_wise", "table_column_wise")


def match_stock(world, specs, fused_params=ADAGRAD, weighted=False, tolerance=2e-5, **kind):
    results = []
    ours = Run(world, specs, fused_params, weighted=weighted)
    for run in ours, stock_run(world, specs, fused_params, weighted=weighted):
        outputs = run.train(batches_of(world, specs, weighted=weighted, **kind))
        # Optimizer state comes first, so that it has to flush the cache itself.
        results.append((outputs, run.fused_state(), run.weights()))
    assert_close(*results, tolerance)
    assert [list(output) for output in results[0][0]] == [list(o) for o in results[1][0]]
    held = {(t.name[0], t.placement) for m in embedding_modules(ours.model) for t in m.tables}
    names = {key.split(".")[2] for key, _ in results[0][2] if key != "head.scale"}
    fused = [spec for spec in specs if spec.sharding != "data_parallel"]
    assert held == {(spec.name, spec.placement) for spec in fused if spec.name in names}
    return ours


def vary(world, sharding):
    """Gloo cannot give the ranks different batch sizes where rows are split."""
    return "by_rank" if world.cuda or "row" not in sharding else "alike"


def match_torch(world, specs, **kind):
    run = Run(world, specs, SGD, weighted=kind.get("weighted", False))
    batches = [batch.to(world.device) for batch in batches_of(world, specs, **kind)]
    outputs = run.train(batches)
    expected, weights = train_unsharded(world, specs, **kind)
    assert_close(outputs, expected)
    assert_parts_of(run.weights(), weights)
    for used, fresh in zip(batches, batches_of(world, specs, **kind), strict=True):
        assert used.features.values().tolist() == fresh.features.values().tolist()
        assert used.features.lengths().tolist() == fresh.features.lengths().tolist()


@case("grid_shard", ranks=(4,))
@case(*FLAT, *BY_HOST, "data_parallel", ranks=(2, 4))
def bags(world, sharding):
    match_stock(world, three(sharding))


@case(*product(["grid_shard"], KERNELS), ranks=(4,), backends=GLOO)
@case(*product(FLAT + BY_HOST, KERNELS), backends=GLOO)
def one_placement(world, sharding, placement):
    match_stock(world, three(sharding, [placement] * 3))


@case("table_row_wise", "grid_shard", ranks=(4,))
@case(*FLAT, "data_parallel")
def weighted(world, sharding):
    match_stock(world, three(sharding), weighted=True)


@case("data_parallel", backends=NCCL)
@case(*FLAT, ranks=(2, 4))
def sequences(world, sharding):
    match_stock(world, three(sharding, pooling="none"))


@case("data_parallel", backends=NCCL)
@case(*BY_HOST, ranks=(4,))
@case(*FLAT)
def variable_batches(world, sharding):
    match_stock(world, three(sharding), variable=vary(world, sharding))


@case("row_wise", "table_wise")
def variable_batches_in_two_groups(world, sharding):
    specs = three(sharding, home=0)
    match_torch(
        world,
        [*specs, Spec("d", sharding, "cached", pooling="mean")],
        variable=vary(world, sharding),
    )


@case()
def variable_batches_of_sequences(world):
    match_stock(world, three("table_wise", pooling="none"), variable="by_rank")


@case("row_wise", "column_wise", backends=NCCL)
def adam(world, sharding):
    match_stock(world, three(sharding), ADAM, tolerance=1e-4)


@case("L2", "DECOUPLE", ranks=(1,), backends=NCCL)  # on CPU, FBGEMM ignores the decay
def weight_decay(world, mode):
    decay = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode[mode]}
    match_stock(world, three("table_wise"), ADAGRAD | decay)


@case()
def half_precision(world):
    specs = three("row_wise", data_type=DataType.FP16)
    match_stock(world, specs, ADAGRAD | {"stochastic_rounding": False}, tolerance=5e-3)


@case(ranks=(2, 4))
def gradient_scaling_under_all_shardings(world):
    shardings = (*FLAT, *BY_HOST, "data_parallel")
    specs = [Spec(f"t{n}", s, list(KERNELS)[n % 3], home=n) for n, s in enumerate(shardings)]
    match_torch(world, specs)


@case("row_wise", "table_row_wise", backends=NCCL)
@case("table_wise", "column_wise")
def unequal_batches(world, sharding):
    match_torch(world, three(sharding), size=[6, 3])


@case("row_wise", backends=NCCL)
@case("table_wise", "column_wise")
def rank_with_batch_size_0(world, sharding):
    match_torch(world, three(sharding), size=[6, 0])


@case("sum", "none")
def rank_with_no_shard(world, pooling):
    ours = match_stock(world, three("table_wise", home=1, pooling=pooling))
    assert len(embedding_modules(ours.model)) == world.rank


@case("sum", "none", ranks=(2, 4))
def fewer_rows_than_ranks(world, pooling):
    specs = three("row_wise", pooling=pooling)
    match_torch(world, [replace(spec, rows=world.size - 1) for spec in specs])


@case("table_row_wise", "grid_shard", ranks=(4,))
@case("row_wise", "table_wise", "column_wise")
def mean_pooling(world, sharding):
    match_torch(world, three(sharding, pooling="mean"))


@case("plain", "weighted", "variable")
def row_wise_mean_as_in_stock(world, kind):
    variable = kind == "variable" and vary(world, "row_wise")
    specs = three("row_wise", pooling="mean")
    match_stock(world, specs, weighted=kind == "weighted", variable=variable)


@case("on_every_rank")
@case("on_one_rank", backends=NCCL)
def row_wise_mean_of_an_empty_batch(world, where):
    match_torch(world, three("row_wise", pooling="mean"), size=[0, 6 * (where == "on_one_rank")])


@case()
def table_row_wise_with_empty_batches(world):
    match_torch(world, three("table_row_wise"), size=[0, 0])


@case("row_wise", "table_wise", "column_wise", "data_parallel")
def mean_and_sum_beside_a_row_wise_mean(world, sharding):
    specs = [
        Spec("a", "row_wise", "cached", pooling="mean"),
        Spec("b", sharding, "cached"),
        Spec("c", sharding, "uvm", pooling="mean", home=1),
    ]
    match_torch(world, specs)


@case(*product(["row_wise", "table_wise", "column_wise"], ["sum", "mean"]))
def shared_features_and_tables(world, sharding, pooling):
    specs = [
        Spec("a", sharding, "cached", features=("x", "y"), pooling=pooling),
        Spec("b", sharding, "hbm", features=("x",), home=1),
    ]
    match_torch(world, specs)


@case()
def shared_features_of_sequences(world):
    specs = [
        Spec("a", "row_wise", "cached", features=("x", "y"), pooling="none"),
        Spec("b", "row_wise", "hbm", features=("x",), pooling="none"),
    ]
    match_stock(world, specs)


@case()
def data_parallel_replicas_agree_after_meta_init(world):
    torch.manual_seed(world.rank)
    specs = [Spec("a", "data_parallel"), Spec("b", "row_wise", "cached")]
    run = Run(world, specs, load=False)
    replicas = []
    for batches in [], batches_of(world, specs):
        run.train(batches)
        replicas.append([None] * world.size)
        dist.all_gather_object(
            replicas[-1], run.weights()["sparse.embedding_bags.a.weight", (0, 0)]
        )
    for first, second in replicas:
        assert first.std() > 0.01
        assert torch.equal(first, second)


@case()
def one_cache_for_a_rank_unless_it_would_widen_slots(world):
    cache = CacheParams(load_factor=0.5, prefetch_pipeline=True)
    counts = []
    for dim in 16, 32:
        specs = [
            *three("row_wise", cache=cache),
            Spec("d", "row_wise", "cached", 40, dim, cache=cache),
        ]
        run = Run(world, specs, SGD)
        run.train(batches_of(world, specs))
        counts.append((len(embedding_modules(run.model)), run.weights(), specs))
    for (count, weights, specs), expected in zip(counts, (1, 2), strict=True):
        assert count == expected
        assert_parts_of(weights, train_unsharded(world, specs)[1])
