import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from planners import Constraint, Hardware, Profile, TableSpec, Training, make_plan
from planners.model.traffic import Traffic
from sharded_tbe import DynamicTable, TableBatchedEmbedding, optim
from sharded_tbe.bench.harness.batches import draw
from sharded_tbe.bench.harness.workloads import Feature, Workload

CPU = torch.device("cpu")
ROOMY = Hardware(hbm=2**50, host=2**50)
TRAINING = Training(batch_size=8)


@given(
    capacity=st.integers(1, 2**30),
    placement=st.sampled_from(["hbm", "uvm", "cached"]),
    admission=st.sampled_from(
        [{}, {"admit_after": 2}, {"admit_after": 3, "admission_counters": 1000}]
    ),
)
def test_predicted_memory_is_the_modules(capacity, placement, admission):
    fraction = 0.1 if placement == "cached" else None
    spec = TableSpec(name="t", rows=capacity, dim=8, dynamic=True, row_states=1, **admission)
    pins = {"t": Constraint(placement=placement, cache_fraction=fraction)}
    [rank] = make_plan([spec], ROOMY, TRAINING, constraints=pins).ranks
    table = DynamicTable("t", capacity, 8, placement, fraction, **admission)
    memory = TableBatchedEmbedding([table], optim.RowwiseAdagrad(), device="meta").memory()
    held = rank.hbm_bytes - rank.batch_bytes - rank.cache_slots
    assert held == pytest.approx(memory.device_bytes, abs=256)
    assert rank.host_bytes == pytest.approx(memory.host_bytes, abs=256)


def test_a_key_map_counts_against_the_hbm_budget():
    hardware, sizes = Hardware(hbm="1GiB", host="1TiB"), {"name": "t", "rows": 10**8, "dim": 64}
    make_plan([TableSpec(**sizes)], hardware, TRAINING)
    with pytest.raises(ValueError, match=r"HBM is short.* they need 2\.9\d GiB"):
        make_plan([TableSpec(**sizes, dynamic=True)], hardware, TRAINING)


def test_row_shards_divide_the_key_map_and_its_stated_counters():
    admission = {"admit_after": 2, "admission_counters": 100}
    table = TableSpec(name="t", rows=10, dim=4, dynamic=True, **admission)
    hardware = Hardware(hbm=2**30, host=0, ranks=3)
    plan = make_plan(
        [table], hardware, TRAINING, constraints={"t": Constraint(sharding="row_wise")}
    )
    assert [rank.keymap_bytes for rank in plan.ranks] == [
        28 * rows + 8 * 10 * rows for rows in (4, 4, 2)
    ]


def test_a_dynamic_table_is_never_replicated_or_cut_by_column():
    hardware = Hardware(hbm="1TiB", host=0, ranks=8, ranks_per_host=4)
    busy = Training(batch_size=65536)
    for dynamic, expected in (False, {"data_parallel"}), (True, {"table_wise", "row_wise"}):
        table = TableSpec(name="t", rows=5, dim=256, dynamic=dynamic)
        assert make_plan([table], hardware, busy).tables["t"].sharding in expected


@pytest.mark.parametrize(
    ("rows", "sharding"),
    [(100, "column_wise"), (100, "table_row_wise"), (6, "row_wise"), (2**30 + 1, "table_wise")],
)
def test_a_sharding_that_a_key_map_cannot_have_is_refused(rows, sharding):
    table = TableSpec(name="t", rows=rows, dim=128, dynamic=True)
    hardware = ROOMY.model_copy(update={"ranks": 4})
    with pytest.raises(
        ValueError, match=r"dynamic table 't' .* table_wise on one rank or row_wise"
    ):
        make_plan([table], hardware, TRAINING, constraints={"t": Constraint(sharding=sharding)})


def test_admission_is_refused_for_a_static_table():
    with pytest.raises(ValueError, match="need dynamic=True"):
        TableSpec(name="t", rows=1, dim=1, admit_after=2)


@pytest.mark.parametrize(
    "ids",
    [
        [0, 2**63 - 1, -(2**63), -2, -1, 2**64 - 3],
        np.array([0, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1, 2**64 - 3], np.uint64),
        torch.tensor([0, 2**63 - 1, -(2**63), -2, -1, -3]),
    ],
)
def test_a_profile_takes_any_id_of_a_dynamic_table(ids):
    batches = [(1, {"dynamic": ids, "static": ids})]
    profile = Profile.from_batches({"dynamic": 100, "static": 100}, batches, dynamic=["dynamic"])
    seen = {name: (each.ids_per_example, each.seen_rows) for name, each in profile.tables.items()}
    assert seen == {"dynamic": (5, 5), "static": (5, 1)}


@pytest.mark.parametrize("capacity", [5000, 10**6])
def test_ids_that_differ_only_in_their_high_bits_are_told_apart(capacity):
    ids = ((10**6) ** np.random.default_rng(0).random(40_000)).astype(int) << 40
    profile = Profile.from_batches({"t": capacity}, [(20_000, {"t": ids[:20_000]})], dynamic=["t"])
    table = TableSpec(name="t", rows=capacity, dim=8, dynamic=True)
    plan = make_plan([table], ROOMY, Training(batch_size=4096), profile=profile)
    assert plan.tables["t"].distinct_rows == pytest.approx(len(np.unique(ids[-4096:])), rel=0.08)


@pytest.mark.parametrize(
    ("capacity", "skew", "sampled"), [(10_000, 1.05, 32), (30_000, 1.05, 4), (10_000, 0, 32)]
)
def test_predicted_new_ids_are_those_that_a_full_table_inserts(capacity, skew, sampled):
    load = Workload(features=(Feature(100_000, 4, 1),), batch_size=2048, skew=skew)
    batches = [each.indices.long() << 30 for each in itertools.islice(draw(load, CPU), 200)]
    sample = [(load.batch_size, {"t": ids}) for ids in batches[:sampled]]
    profile = Profile.from_batches({"t": capacity}, sample, dynamic=["t"])
    spec = TableSpec(name="t", rows=capacity, dim=4, dynamic=True)
    traffic = Traffic(spec, profile.tables["t"], Training(batch_size=load.batch_size), ranks=1)

    module = TableBatchedEmbedding([DynamicTable("t", capacity, 4)], optim.SGD(), device=CPU)
    inserts = []
    for ids in batches:
        module(ids, torch.arange(len(ids) + 1)).sum().backward()
        inserts.append(module.cache_stats().dynamic["t"].inserts)
    assert traffic.new_ids == pytest.approx((inserts[-1] - inserts[-51]) / 50, rel=0.15)


def test_ids_that_fit_their_capacity_are_never_new_once_all_are_seen():
    spec = TableSpec(name="t", rows=1000, dim=4, dynamic=True, skew=1.05)
    assert Traffic(spec, None, Training(batch_size=64), ranks=1).new_ids == pytest.approx(
        0, abs=1e-3
    )


def plan_for_uniform_ids(capacity, pin):
    ids = np.random.default_rng(0).integers(100_000, size=40_000) << 30
    profile = Profile.from_batches({"t": capacity}, [(len(ids), {"t": ids})], dynamic=["t"])
    table = TableSpec(name="t", rows=capacity, dim=8, dynamic=True)
    training = Training(batch_size=2048)
    return make_plan([table], ROOMY, training, profile=profile, constraints={"t": pin}).tables["t"]


def test_a_cache_of_all_rows_misses_none_however_many_ids_take_turns_in_them():
    planned = plan_for_uniform_ids(10_000, Constraint(cache_fraction=1))
    assert planned.misses == pytest.approx(0, abs=1)
    assert "TOO SMALL" not in planned.reason


def test_a_plan_says_that_a_batch_has_more_ids_than_the_capacity():
    planned = plan_for_uniform_ids(1000, Constraint())
    assert planned.reason.startswith("TOO SMALL for a step's 2,0")
    assert planned.distinct_rows == 1000
