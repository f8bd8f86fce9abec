import pytest
import torch
from torch import nn

pytest.importorskip("torchrec")

import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import sharding_plan as stock
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.types import BoundsCheckMode, CacheParams
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from planners import Constraint, Hardware
from planners.report.inputs import inputs_of
from planners.torchrec import ShardingPlanner, profile_features
from sharded_tbe import optim
from sharded_tbe.distributed import get_sharders
from tests.distributed.launch import torchrun

ONE = Hardware(hbm="1GiB", host="64GiB")


def bags(rows, dim, device="meta"):
    configs = [
        torchrec.EmbeddingBagConfig(name=n, num_embeddings=r, embedding_dim=dim, feature_names=[n])
        for n, r in rows.items()
    ]
    return nn.ModuleDict(
        {"bags": torchrec.EmbeddingBagCollection(configs, device=torch.device(device))}
    )


@pytest.mark.parametrize("rows", [1001, 3, 1])
@pytest.mark.parametrize(
    ("pin", "generator"),
    [
        ({"sharding": "table_wise", "ranks": (2,)}, stock.table_wise(2)),
        ({"sharding": "row_wise"}, stock.row_wise()),
        ({"sharding": "column_wise", "ranks": (3, 0)}, stock.column_wise([3, 0])),
        ({"sharding": "table_row_wise", "ranks": (2, 3)}, stock.table_row_wise(1)),
        ({"sharding": "grid_shard", "ranks": (0, 1, 2, 3)}, stock.grid_shard([0, 1])),
        ({"sharding": "data_parallel"}, stock.data_parallel()),
    ],
)
def test_shards_are_cut_as_torchrec_cuts_them(rows, pin, generator):
    model, sharder = bags({"a": rows}, 256), EmbeddingBagCollectionSharder()
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    hardware = Hardware(hbm="1GiB", host="1GiB", ranks=4, ranks_per_host=2)
    plan = ShardingPlanner(hardware, constraints={"a": Constraint(**pin)}).plan(model, [sharder])
    expected = stock.construct_module_sharding_plan(
        model["bags"], {"a": generator}, sharder, 2, 4, "cuda"
    )
    assert plan.plan["bags"]["a"] == expected["a"]


@pytest.mark.parametrize(
    ("stated", "depth"), [({}, 11), ({"prefetch": 1}, 1), ({"prefetch": 11}, 11)]
)
def test_the_plan_chooses_only_a_prefetch_that_is_not_stated(stated, depth):
    constraints = {"a": ParameterConstraints(pooling_factors=[100.0])}
    hardware = Hardware(hbm="4GiB", host="64GiB")
    planner = ShardingPlanner(hardware, 8192, constraints=constraints, skew={"a": 1.05}, **stated)
    planner.plan(bags({"a": 5 * 10**7}, 128))
    assert planner.last_plan.training.prefetch == depth
    batch = inputs_of(planner.last_plan, None)[0]
    assert ("the plan chose the prefetch" in batch.source) == (not stated)


def test_torchrecs_topology_and_constraints_are_honoured():
    constraints = {
        "a": ParameterConstraints(
            sharding_types=["row_wise"],
            cache_params=CacheParams(load_factor=0.03, prefetch_pipeline=True),
            bounds_check_mode=BoundsCheckMode.FATAL,
            pooling_factors=[20.0],
        ),
        "b": ParameterConstraints(compute_kernels=["fused_uvm"]),
    }
    planner = ShardingPlanner(
        Topology(2, "cuda", hbm_cap=2**31), 64, constraints=constraints, skew={"c": 1.1}
    )
    plan = planner.plan(bags({"a": 10**7, "b": 10**7, "c": 10**8}, 64)).plan["bags"]
    assert (plan["a"].sharding_type, plan["a"].bounds_check_mode) == (
        "row_wise",
        BoundsCheckMode.FATAL,
    )
    assert plan["a"].cache_params == CacheParams(load_factor=0.03, prefetch_pipeline=True)
    kernels = [sharding.compute_kernel for sharding in plan.values()]
    assert kernels == ["fused_uvm_caching", "fused_uvm", "fused_uvm_caching"]
    assert planner.last_plan.tables["a"].ids == 20 * 128
    assert max(rank.hbm_bytes for rank in planner.last_plan.ranks) <= 0.85 * 2**31


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"usre": ParameterConstraints()}, "'usre', which does not exist; did you mean 'user'"),
        ({"user": ParameterConstraints(compute_kernels=["key_value"])}, "'user'.*key_value"),
        ({"user": ParameterConstraints(device_group="cpu")}, "'user'.*device_group"),
    ],
)
def test_constraints_that_cannot_be_honoured_are_named(constraints, message):
    with pytest.raises(ValueError, match=message):
        ShardingPlanner(ONE, constraints=constraints).plan(bags({"user": 10}, 8))


@pytest.mark.parametrize("given_as", ["enum", "ours", "in backward"])
def test_optimizer_state_is_counted(given_as):
    model, planner = bags({"a": 1000}, 8), ShardingPlanner(ONE)
    params = {"enum": {"optimizer": EmbOptimType.ADAM}, "ours": {"optimizer": optim.Adam()}}
    if given_as == "in backward":
        apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {"lr": 0.1})
    planner.plan(model, get_sharders(params.get(given_as)))
    assert planner.last_plan.ranks[0].optimizer_bytes == 2 * 1000 * 8 * 4


def test_a_profile_of_features_and_one_name_in_two_collections():
    model = bags({"a": 100, "b": 100}, 8)
    config = torchrec.EmbeddingConfig(
        name="a", num_embeddings=50, embedding_dim=8, feature_names=["x", "y"]
    )
    model["sequences"] = torchrec.EmbeddingCollection([config], device=torch.device("meta"))
    lengths = torch.tensor([1, 1, 2, 2, 3, 3])
    batch = torchrec.KeyedJaggedTensor(["a", "x", "y"], torch.arange(12), lengths=lengths)
    planner = ShardingPlanner(ONE, 10, profile=profile_features(model, [batch]))
    plan = planner.plan(model)
    assert {path: list(tables) for path, tables in plan.plan.items()} == {
        "bags": ["a", "b"],
        "sequences": ["a"],
    }
    tables = planner.last_plan.tables
    assert {name: t.ids for name, t in tables.items()} == {"bags.a": 10, "b": 10, "sequences.a": 50}
    assert not tables["sequences.a"].table.pooled


def test_the_sharders_tell_which_tables_are_dynamic():
    model = bags({"user": 10**6, "city": 10**6}, 8)
    sharders = get_sharders(dynamic_tables={"user": {"admit_after": 2, "evict": "lfu"}})
    ids = torch.tensor([-(2**63), 2**40, 2**41, 7])
    batch = torchrec.KeyedJaggedTensor(["user"], ids, lengths=torch.tensor([2, 2]))
    profile = profile_features(model, [batch])
    assert profile.tables["user"].seen_rows == 4
    hardware = Hardware(hbm="1GiB", host="1GiB", ranks=4, ranks_per_host=2)
    planner = ShardingPlanner(hardware, profile=profile)
    assert planner.plan(model, sharders).plan["bags"]["user"].sharding_type in (
        "table_wise",
        "row_wise",
    )
    assert sum(rank.keymap_bytes for rank in planner.last_plan.ranks) == (28 + 8) * 10**6


@pytest.mark.slow
def test_a_collective_plan_runs_on_two_ranks():
    done = torchrun(2, "-m", "tests.planners.torchrec.worker")
    assert done.returncode == 0, done.stderr[-4000:]
