"""Pins the time model to the H100 steps that its default constants were fitted to.

This notices a change of the model. It does not validate it, which `bench plans` does.
"""

import pytest

from planners import Constraint, Costs, Hardware, TableSpec, Training, make_plan
from sharded_tbe.bench.harness.workloads import workload
from sharded_tbe.bench.planner.trial import table_specs

ROOMY = Hardware(hbm="1TiB", host="1TiB")


def rank(name, cache_fraction=None, hardware=ROOMY, prefetch=1, policy="lfu"):
    load = workload(name)
    tables = table_specs(load, stated=True)
    pins = {
        table.name: Constraint(cache_fraction=cache_fraction)
        if feature.large and cache_fraction
        else Constraint(placement="hbm")
        for table, feature in zip(tables, load.features, strict=True)
    }
    training = Training(batch_size=load.batch_size, prefetch=prefetch, cache_policy=policy)
    return make_plan(tables, hardware, training, constraints=pins).ranks[0]


@pytest.mark.parametrize(
    ("name", "ms"),
    [("dcn", 0.69), ("dcn-uniform", 1.244), ("dcn-adam", 0.928), ("onehot-64k", 1.04)],
)
def test_lookups_take_the_measured_device_time(name, ms):
    assert rank(name).lookup_ms == pytest.approx(ms, rel=0.2)


def test_narrow_rows_cost_more_than_their_bytes():
    # This is the time to issue a step on the host where it was measured.
    hardware = ROOMY.model_copy(update={"costs": Costs(module_ms=0.278)})
    assert rank("seq-d8", hardware=hardware).step_ms == pytest.approx(0.35, rel=0.1)


@pytest.mark.parametrize(
    ("fraction", "misses", "ms"),
    [(0.0134, 257_000, 6.62), (0.0428, 150_000, 4.0), (0.094, 103_000, 2.76)],
)
def test_transfers_take_the_measured_time(fraction, misses, ms):
    predicted = rank("dcn", fraction)
    assert predicted.misses == pytest.approx(misses, rel=0.15)
    assert predicted.transfer_ms == pytest.approx(ms, rel=0.15)


def test_only_lfu_writes_victims_back_into_the_pages_that_it_reads():
    def planned(policy):
        table = TableSpec(name="t", rows=50_000_000, dim=128, ids_per_bag=13.5)
        training = Training(batch_size=8192, cache_policy=policy)
        pins = {"t": Constraint(cache_fraction=0.1)}
        return make_plan([table], ROOMY, training, constraints=pins).ranks[0]

    lfu, lru = planned("lfu"), planned("lru")
    # 98,000 misses took 4.17 ms with their victims anywhere, and 101,000 took 2.66 with them near.
    assert lfu.misses == pytest.approx(100_000, rel=0.03) == lru.misses
    assert (lru.transfer_ms, lfu.transfer_ms) == pytest.approx((4.17, 2.66), rel=0.15)


def test_host_tables_within_reach_move_at_the_bandwidth_of_the_bus():
    table = TableSpec(name="t", rows=8_000_000, dim=128, ids_per_bag=8)
    pins = {"t": Constraint(placement="uvm")}
    hardware = ROOMY.model_copy(update={"costs": Costs(host_reach_gb=5)})
    [predicted] = make_plan([table], hardware, Training(batch_size=8192), constraints=pins).ranks
    assert predicted.transfer_ms == pytest.approx(
        predicted.misses * 2 * 512 / (1e6 * ROOMY.costs.host_gb_s)
    )


@pytest.mark.parametrize("module_ms", [0.1, 50])
def test_a_step_is_its_longest_part_and_only_prefetch_hides_transfers(module_ms):
    costs = Costs(module_ms=module_ms, overlap=1, launch_share=0, contention=0)
    hardware = ROOMY.model_copy(update={"costs": costs})
    ahead, late = (rank("dcn", 0.1, hardware, prefetch) for prefetch in (1, 0))
    assert ahead.step_ms == pytest.approx(max(ahead.issue_ms, ahead.lookup_ms, ahead.transfer_ms))
    assert late.step_ms == pytest.approx(max(late.issue_ms, late.lookup_ms + late.transfer_ms))


def test_launches_lengthen_lookups_and_lookups_lengthen_transfers():
    costs = Costs(module_ms=0.1, overlap=1, launch_share=0.2, contention=0.5)
    hardware = ROOMY.model_copy(update={"costs": costs})
    in_hbm, cached = (rank("dcn", fraction, hardware) for fraction in (None, 0.1))
    assert in_hbm.step_ms == pytest.approx(in_hbm.lookup_ms + 0.02)
    assert cached.step_ms == pytest.approx(cached.transfer_ms + cached.lookup_ms / 2)
