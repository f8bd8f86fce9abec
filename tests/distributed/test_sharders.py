"""Settings, in one process: what reaches the module, and what is refused by name."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("torchrec")

from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, CacheAlgorithm
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec import DataType, EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import CacheParams, ShardingEnv2D, ShardingStrategy

from sharded_tbe import Cache, optim
from sharded_tbe._util.ranks import start_process_group
from sharded_tbe.distributed import embedding_modules, get_sharders
from sharded_tbe.distributed.pipeline import default_prefetch
from tests.distributed.cases.shardings import match_stock, match_torch
from tests.distributed.support import (
    ADAGRAD,
    KERNELS,
    SGD,
    Model,
    Run,
    Spec,
    World,
    batches_of,
    collection,
    plan_of,
    three,
)

Decay = fbgemm.WeightDecayMode
CACHED = [Spec("a", placement="cached", rows=100)]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    start_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield World(0, [torch.device("cpu")], tmp_path_factory.mktemp("world"))
    dist.destroy_process_group()


def module_of(world, fused_params, specs=CACHED, **options):
    (module,) = embedding_modules(Run(world, specs, fused_params, **options).model)
    return module


def test_every_default_sharder_has_a_counterpart():
    assert [s.module_type for s in get_sharders()] == [
        s.module_type for s in get_default_sharders()
    ]


def test_the_planner_is_offered_only_kernels_that_work():
    sharder = get_sharders()[0]
    assert sharder.compute_kernels("row_wise", "cuda") == list(KERNELS.values())
    assert sharder.compute_kernels("data_parallel", "cuda") == ["dense"]


@pytest.mark.parametrize(
    ("fused_params", "expected"),
    [
        (None, optim.SGD(0.01)),
        ({"learning_rate": 0.5, "eps": 1e-3, "weight_decay": 0.1}, optim.SGD(0.5)),
        ({"max_gradient": 3.0}, optim.SGD()),
        ({"gradient_clipping": True}, optim.SGD(max_gradient=1.0)),
        ({"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 0.1}, optim.Adagrad(eps=0.1)),
        (ADAGRAD | {"weight_decay": 0.2}, optim.RowwiseAdagrad(0.1, eps=0.01)),
        (
            ADAGRAD | {"weight_decay": 0.2, "weight_decay_mode": Decay.DECOUPLE},
            optim.RowwiseAdagrad(0.1, eps=0.01, weight_decay=0.2, weight_decay_mode="decoupled"),
        ),
        (
            {"optimizer": EmbOptimType.ADAM, "betas": (0.5, 0.6), "weight_decay": 0.1},
            optim.Adam(beta1=0.5, beta2=0.6, weight_decay=0.1),
        ),
        ({"optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM}, optim.PartialRowwiseAdam()),
        ({"optimizer": EmbOptimType.LAMB, "beta1": 0.7}, optim.LAMB(beta1=0.7)),
        ({"optimizer": EmbOptimType.PARTIAL_ROWWISE_LAMB}, optim.PartialRowwiseLAMB()),
        ({"optimizer": EmbOptimType.LARS_SGD, "eta": 0.1}, optim.LARS(eta=0.1)),
        ({"optimizer": optim.Adam(0.3, eps=0.1), "learning_rate": 0.2}, optim.Adam(0.2, eps=0.1)),
    ],
)
def test_the_optimizer_is_the_one_that_fbgemm_would_run(world, fused_params, expected):
    assert module_of(world, fused_params).optimizer == expected


@pytest.mark.parametrize(
    "extra",
    [
        {"weight_decay": 0.1},
        {"optimizer": EmbOptimType.EXACT_SGD, "weight_decay": 0.1, "momentum": 0.5},
        {"optimizer": EmbOptimType.EXACT_ADAGRAD, "weight_decay": 0.1},
    ],
)
def test_hyperparameters_act_as_in_stock_torchrec(world, extra):
    match_stock(world, three("table_wise"), ADAGRAD | extra)


def test_counter_based_regularization(world):
    counter = fbgemm.CounterBasedRegularizationDefinition(
        fbgemm.CounterWeightDecayMode.DECOUPLE,
        counter_halflife=20,
        learning_rate_mode=fbgemm.LearningRateMode.TAIL_ID_LR_INCREASE,
        tail_id_threshold=fbgemm.TailIdThreshold(0.5, is_ratio=True),
    )
    decay = {"weight_decay": 0.2, "weight_decay_mode": Decay.COUNTER}
    module = module_of(world, ADAGRAD | decay | {"counter_based_regularization": counter})
    assert module.optimizer == optim.CounterRowwiseAdagrad(
        0.1,
        eps=0.01,
        weight_decay=0.2,
        weight_decay_mode="decoupled",
        counter_halflife=20,
        learning_rate_mode="tail_id_lr_increase",
        tail_id_threshold=0.5,
        tail_id_threshold_is_ratio=True,
    )


@pytest.mark.parametrize(
    ("fused_params", "cache", "options", "slots"),
    [
        ({}, None, {}, 20),
        ({"cache_load_factor": 0.5}, None, {}, 50),
        ({"cache_load_factor": 0.5}, CacheParams(load_factor=0.1), {}, 10),
        ({"cache_sets": 2}, None, {}, 64),
        ({}, CacheParams(algorithm=CacheAlgorithm.LRU), {"cache": Cache(rows=7)}, 7),
        ({"cache": Cache(rows=9)}, None, {}, 9),
        ({"enforce_hbm": True}, None, {}, 0),
    ],
)
def test_the_size_of_the_cache(world, fused_params, cache, options, slots):
    specs = [Spec("a", placement="cached", rows=100, cache=cache)]
    assert module_of(world, fused_params, specs, **options).memory().cache_slots == slots


def test_dtypes_and_bounds_checks(world):
    specs = [Spec("a", placement="cached", data_type=DataType.BF16)]
    params = {"output_dtype": SparseType.FP16, "bounds_check_mode": BoundsCheckMode.FATAL}
    (module,) = embedding_modules(Run(world, specs, params).model)
    assert module.split_embedding_weights()[0].dtype == torch.bfloat16
    assert module(torch.tensor([1]), torch.tensor([0, 1])).dtype == torch.float16
    with pytest.raises((ValueError, IndexError), match="'a'"):
        module(torch.tensor([99]), torch.tensor([0, 1]))


def test_the_reporter_is_the_callers_own_object(world):
    class Log(list):
        def add(self, report):
            self.append(report.step)

    log = Log()
    run = Run(world, CACHED, SGD | {"stats_reporter": log.add}, stats_interval=2)
    run.train(batches_of(world, CACHED, steps=5))
    assert log == [2, 4]


@pytest.mark.parametrize(
    ("fused_params", "named"),
    [
        ({"learning_rat": 0.1}, "learning_rat"),
        ({"learning_rate": -1}, "lr"),
        ({"optimizer": EmbOptimType.NONE}, "optimizer NONE"),
        ({"optimizer": optim.SGD(), "eps": 0.1}, "SGD has no eps"),
        (ADAGRAD | {"weight_decay_mode": Decay.COWCLIP}, "weight_decay_mode COWCLIP"),
        (ADAGRAD | {"weight_decay_mode": Decay.COUNTER}, "counter_based_regularization"),
        ({"cache_precision": SparseType.FP16}, "cache_precision FP16"),
        ({"enable_raw_embedding_streaming": True}, "enable_raw_embedding_streaming"),
        ({"cache_load_factor": 2}, "cache_load_factor"),
        ({"output_dtype": SparseType.INT8}, "output_dtype INT8"),
        ({"optimizer_state_dtypes": {"momentum1": "BF16"}}, "optimizer_state_dtypes"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(world, fused_params, named):
    with pytest.raises(ValueError, match=f"table 'a': .*{named}"):
        module_of(world, fused_params, [Spec("a", placement="cached", cache=None)])


def test_other_refusals(world):
    with pytest.raises(ValueError, match=r"no option learning_rate.*fused_params"):
        get_sharders(learning_rate=0.1)
    with pytest.raises(ValueError, match="accumulate"):
        get_sharders(accumulate=0)
    with pytest.raises(ValueError, match="table 'a': stash_weights"):
        Run(world, CACHED, sparse=collection(CACHED, stash_weights=True))
    fully = mock.Mock(spec=ShardingEnv2D, sharding_strategy=ShardingStrategy.FULLY_SHARDED)
    with pytest.raises(ValueError, match="FULLY_SHARDED"):
        get_sharders()[0].shard(collection(CACHED), {}, fully)


def test_the_fused_optimizer_sets_step_and_hyperparameters(world):
    run = Run(world, CACHED)
    (module,) = embedding_modules(run.model)
    run.optimizer.set_optimizer_step(7)
    run.optimizer.update_hyper_parameters({"lr": 0.5, "eps": 0.25, "beta1": 0.1})
    assert (module.step, module.optimizer) == (7, optim.RowwiseAdagrad(0.5, eps=0.25))
    with pytest.raises(ValueError, match="lower_bound"):
        run.optimizer.update_hyper_parameters({"lower_bound": 0.5})


def test_sharding_on_the_meta_device_allocates_nothing(world):
    specs = [Spec("a", "column_wise", "cached", rows=2**28), Spec("b", "row_wise", rows=2**30)]
    model = DistributedModelParallel(
        Model(collection(specs)),
        device=torch.device("meta"),
        plan=plan_of(world, specs),
        sharders=get_sharders(ADAGRAD),
        init_data_parallel=False,
    )
    assert not isinstance(model.module.sparse, EmbeddingBagCollection)
    assert model.state_dict()["sparse.embedding_bags.a.weight"].size() == (2**28, 16)
    assert [module.device.type for module in embedding_modules(model)] == ["meta", "meta"]


tables = st.tuples(
    st.sampled_from(["table_wise", "row_wise", "column_wise", "data_parallel"]),
    st.sampled_from(list(KERNELS)),
    st.integers(1, 30),
    st.sampled_from([4, 16, 48]),
    st.lists(st.sampled_from("xyz"), min_size=1, max_size=2, unique=True).map(tuple),
    st.sampled_from(["sum", "mean"]),
)


@settings(max_examples=20)
@given(st.lists(tables, min_size=1, max_size=4))
def test_any_mix_of_tables_trains_as_it_does_unsharded(world, fields):
    match_torch(world, [Spec(f"t{number}", *table) for number, table in enumerate(fields)])


@pytest.mark.parametrize("placement, depth", [("hbm", 1), ("uvm", 11), ("cached", 11)])
def test_a_gpu_prefetches_deeply_only_for_tables_in_host_memory(world, placement, depth):
    assert default_prefetch(Run(world, [Spec("a", "table_wise", placement)]).model) == depth
