"""What TorchRec programs do around their sharders."""

import gc
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import CacheParams, ShardingEnv
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from sharded_tbe.distributed import PrefetchPipeline, embedding_modules, get_sharders
from tests.distributed.cases.pipelines import drain, prepared_batches
from tests.distributed.cases.registry import GLOO, NCCL, case
from tests.distributed.support import (
    ADAGRAD,
    ADAM,
    SGD,
    Model,
    Run,
    Spec,
    assert_close,
    assert_parts_of,
    batch_of,
    batches_of,
    collection,
    initial_weights,
    local_parts,
    sharding_of,
    stock_run,
    stock_sharders,
    three,
)


@case()
def optimizers_in_backward_with_a_scheduler(world):
    specs, results = three("row_wise"), []
    for build in Run, stock_run:
        sparse = collection(specs)
        for name, kind, arguments in [
            ("a", torchrec.optim.RowWiseAdagrad, {"lr": 0.2, "eps": 0.01}),
            ("b", torch.optim.SGD, {"lr": 0.3}),
            ("c", torch.optim.Adagrad, {"lr": 0.05, "eps": 0.1}),
        ]:
            _apply_optimizer_in_backward(kind, sparse.embedding_bags[name].parameters(), arguments)
        run = build(world, specs, {}, sparse=sparse)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        for batch in batches_of(world, specs):
            run.train([batch])
            with warnings.catch_warnings(action="ignore"):
                scheduler.step()
        rates = [group["lr"] for group in run.optimizer.param_groups]
        shapes = {name: list(p.shape) for name, p in run.model.named_parameters()}
        results.append((run.weights(), run.fused_state(), rates, shapes))
    assert_close(*results)


@case("sum", "none")
def one_seed_gives_the_weights_of_stock_torchrec(world, pooling):
    specs = [*three("column_wise", pooling=pooling), Spec("d", "row_wise", "uvm", pooling=pooling)]
    weights = []
    for build in Run, stock_run:
        torch.manual_seed(world.rank)
        weights.append(build(world, specs, load=False).weights())
    assert_close(*weights, 0)


@case()
def init_fn_and_reset_parameters(world):
    specs = three("column_wise")
    sparse = collection(specs, init_fn=lambda weight: torch.nn.init.constant_(weight, 0.25))
    run = Run(world, specs, SGD, sparse=sparse, load=False)
    batches = batches_of(world, specs, steps=2)
    first = run.train(batches)[0]
    run.model.module.sparse.reset_parameters()
    assert_close(run.train(batches)[0], first, 0)
    lengths = batches[0].features["f_c"].lengths()
    assert_close(first["f_c"], lengths[:, None].expand(-1, 16) * 0.25)


@case(ranks=(1,))
def stock_planner_with_constraints(world):
    specs = [Spec(name, rows=1000) for name in "abc"]
    model, sharders = Model(collection(specs)), get_sharders(ADAGRAD)
    cache = CacheParams(load_factor=0.25, algorithm=CacheAlgorithm.LRU, prefetch_pipeline=True)
    constraints = {
        "a": ParameterConstraints(["table_wise"], ["fused"]),
        "b": ParameterConstraints(["table_wise"], ["fused_uvm"]),
        "c": ParameterConstraints(["table_wise"], ["fused_uvm_caching"], cache_params=cache),
    }
    planner = EmbeddingShardingPlanner(Topology(1, "cuda"), constraints=constraints)
    plan = planner.plan(model, sharders)
    for table in plan.plan["sparse"].values():  # planned for a GPU, wherever this runs
        shard = table.sharding_spec.shards[0]
        table.sharding_spec.shards[0] = replace(shard, placement=f"rank:0/{world.device}")
    model = DistributedModelParallel(model, device=world.device, plan=plan, sharders=sharders)
    model(batch_of(specs, 0).to(world.device))[0].backward()
    (module,) = embedding_modules(model)
    assert [(t.placement, t.cache_fraction) for t in module.tables] == [
        ("hbm", None),
        ("uvm", None),
        ("cached", 0.25),
    ]
    assert module.step == 1


@case()
def quantized_comms(world):
    specs, results = three("table_wise"), []
    config = QCommsConfig(forward_precision=CommType.FP16, backward_precision=CommType.FP16)
    for build in Run, stock_run:
        codecs = get_qcomm_codecs_registry(config, device=world.device)
        run = build(world, specs, qcomm_codecs_registry=codecs)
        results.append((run.train(batches_of(world, specs)), run.weights()))
    assert_close(*results, 3e-3)
    output = results[0][0][0]["f_a"]
    assert torch.equal(output, output.half().float())


@case(backends=NCCL)
def index_dedup(world):
    specs = three("row_wise", pooling="none")
    runs = [build(world, specs, use_index_dedup=True) for build in (Run, stock_run)]
    assert_close(*[(run.train(batches_of(world, specs)), run.weights()) for run in runs])


def wrapping_sharders(fused_params):
    bags, _ = stock_sharders(fused_params)
    return [
        FeatureProcessedEmbeddingBagCollectionSharder(bags),
        ManagedCollisionEmbeddingBagCollectionSharder(bags),
    ]


def position_weighted(specs):
    processors = PositionWeightedModuleCollection({spec.keys[0]: 4 for spec in specs})
    return FeatureProcessedEmbeddingBagCollection(collection(specs, weighted=True), processors)


def managed_collision(world, specs):
    bags = collection(specs, init_fn=lambda weight: torch.nn.init.constant_(weight, 0.25))
    remappers = {
        spec.name: MCHManagedCollisionModule(spec.rows, world.device, LFU_EvictionPolicy(), 2, 500)
        for spec in specs
    }
    return ManagedCollisionEmbeddingBagCollection(
        bags, ManagedCollisionCollection(remappers, bags.embedding_bag_configs())
    )


@case()
def feature_processors(world):
    specs, results, counts = three("table_wise"), [], []
    batches = batches_of(world, specs, steps=5)
    in_hbm = three("table_wise", ["hbm"] * 3)
    for placed, sharders in (specs, get_sharders), (in_hbm, wrapping_sharders):
        torch.manual_seed(0)
        run = Run(world, placed, sharders=sharders, sparse=position_weighted(specs), load=False)
        outputs, _ = drain(PrefetchPipeline(run.model, run.optimizer, world.device), batches)
        results.append((outputs, run.weights(), run.fused_state()))
        counts.append(prepared_batches(run))
    assert_close(*results)
    assert counts == [{5}, set()]


@case()
def managed_collision_evicts_rows(world):
    specs = [replace(spec, rows=8) for spec in three("row_wise")]
    batches = batches_of(world, [replace(spec, rows=500) for spec in specs], steps=5)
    in_hbm = [replace(spec, placement="hbm") for spec in specs]
    oracle = wrapping_sharders if world.cuda else get_sharders  # FBGEMM cannot evict on CPU
    runs = [
        Run(world, placed, sharders=sharders, sparse=managed_collision(world, specs), load=False)
        for placed, sharders in [(specs, get_sharders), (in_hbm, oracle)]
    ]
    assert_close(*[(run.train(batches), run.weights(), run.fused_state()) for run in runs])

    (module,) = embedding_modules(runs[0].model)
    runs[0].train(batches[:1])
    runs[0].model.module.sparse._evict({"c": torch.tensor([1, 3, 1], device=world.device)})
    assert not module._runtime.batches.cache.stale, "the eviction flushed the cache"
    assert module.split_embedding_weights()[2][[1, 3]].unique().tolist() == [0.25]
    sums = module.get_optimizer_state()[2]["sum"]
    assert sums[3] == 0 < sums.max()


@case()
def frozen_tables_alone_on_a_rank(world):
    specs = [Spec("a", placement="cached", home=0), Spec("b", placement="cached", home=1)]
    sparse = collection(specs)
    sparse.embedding_bags["b"].requires_grad_(False)
    run = Run(world, specs, sparse=sparse)
    run.train(batches_of(world, specs))
    key = f"sparse.embedding_bags.{'ab'[world.rank]}.weight"
    assert torch.equal(run.weights()[key, (0, 0)], initial_weights(specs)[key]) == (world.rank == 1)


@case()
def a_refused_setting_fails_on_ranks_without_the_table(world):
    with pytest.raises(ValueError, match=r"table 'a'.*compute_kernel key_value"):
        Run(world, [Spec("a", placement="key_value")])


@case()
def state_dicts_move_to_and_from_stock_torchrec(world):
    specs = [*three("row_wise"), Spec("d", "column_wise", "cached")]
    batches = batches_of(world, specs, steps=4)
    params = ADAM if world.cuda else ADAGRAD | {"optimizer": EmbOptimType.EXACT_ADAGRAD}
    results = []
    for first, second in (Run, stock_run), (stock_run, Run):
        source, target = first(world, specs, params), second(world, specs, params)
        source.train(batches[:2])
        target.train(batches[2:])  # warms its cache, and brings it to the same step
        target.optimizer.load_state_dict(source.optimizer.state_dict())
        target.model.load_state_dict(source.model.state_dict())
        results.append([(r.train(batches), r.weights(), r.fused_state()) for r in (source, target)])
    for pair in results:
        assert_close(*pair, 1e-4)


@case(ranks=(1,))
def views_of_host_tables_are_not_copies(world):
    specs = three("table_wise")
    run = Run(world, specs, ADAM)
    run.train(batches_of(world, specs))
    state = run.model.state_dict()
    (module,) = embedding_modules(run.model)
    for spec, view in zip(specs, module.split_embedding_weights(), strict=True):
        key = f"sparse.embedding_bags.{spec.name}.weight"
        for tensor in state[key].local_shards()[0].tensor, dict(run.model.named_parameters())[key]:
            assert (tensor.data_ptr(), tensor.device) == (view.data_ptr(), world.device)
        assert_parts_of(local_parts({key: state[key]}), {key: view.cpu()}, 0)


@case(ranks=(1,))
def a_state_dict_outlives_its_model(world):
    specs = three("table_wise")
    state = Run(world, specs).model.state_dict()
    gc.collect()
    for key, expected in initial_weights(specs).items():
        if key != "head.scale":  # a kernel reads it, where a copy would not need the mapping
            assert_close(state[key].local_shards()[0].tensor.neg().cpu(), -expected, 0)


@case()
def torch_checkpoint_of_state_dicts_from_stock_torchrec(world):
    specs = three("row_wise")
    batches = batches_of(world, specs)
    source, target = stock_run(world, three("table_wise")), Run(world, specs, load=False)
    source.train(batches)
    target.train(batches[:1])
    dcp.save(source.model.state_dict(), checkpoint_id=world.path("saved"))
    state = target.model.state_dict()
    dcp.load(state, checkpoint_id=world.path("saved"))
    target.model.load_state_dict(state)
    assert_close(target.train(batches[:1]), source.train(batches[:1]))


@case(backends=GLOO)
def state_dicts_of_dtensors(world):
    specs = three("row_wise")
    env = ShardingEnv(world.size, world.rank, dist.group.WORLD, output_dtensor=True)
    plain, run = Run(world, specs), Run(world, specs, env=env)
    for each in plain, run:
        each.train(batches_of(world, specs))
    key = "sparse.embedding_bags.c.weight"
    (shard,) = run.model.state_dict()[key].to_local().local_shards()
    assert_close(shard, plain.model.state_dict()[key].local_shards()[0].tensor)


@case(backends=GLOO)
def resharding_in_place(world):
    specs = three("table_wise")
    batches = batches_of(world, specs, steps=4)
    plain, run = Run(world, specs, SGD), Run(world, specs, SGD)
    for each in plain, run:
        each.train(batches[:2])
    run.model.reshard({"sparse": (0, {"c": sharding_of(world, replace(specs[2], home=1))})})
    assert_close(run.train(batches[2:]), plain.train(batches[2:]))
    (module,) = embedding_modules(run.model)
    assert [table.name for table in module.tables] == [["a"], ["b", "c"]][world.rank]
