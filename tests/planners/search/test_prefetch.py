"""A plan prefetches deeply where that is faster, and never at the price of fitting."""

import pytest

from planners import Constraint, DoesNotFitError, Hardware, TableSpec, Training, make_plan
from sharded_tbe.sizing import DEEP_PREFETCH

TABLES = [
    TableSpec(name=f"t{i}", rows=10**7, dim=128, ids_per_bag=30, skew=1.05, row_states=1)
    for i in range(5)
]


def plan(hbm_mib, device="cuda", **training):
    hardware = Hardware(device=device, hbm=hbm_mib * 2**20, host="100GiB")
    return make_plan(TABLES, hardware, Training(batch_size=8192, **training))


def test_a_deep_prefetch_is_chosen_only_for_tables_in_host_memory():
    shallow, deep = plan(4000), plan(4000, deep_prefetch=True)
    assert (shallow.training.prefetch, deep.training.prefetch) == (1, DEEP_PREFETCH)
    assert deep.step_ms < 0.9 * shallow.step_ms
    assert deep.ranks[0].batch_bytes > shallow.ranks[0].batch_bytes
    assert deep.ranks[0].hbm_bytes <= 4000 * 2**20
    assert plan(40_000, deep_prefetch=True).training.prefetch == 1


def test_a_cpu_keeps_one_batch_ahead():
    assert plan(4000, "cpu", deep_prefetch=True).training.prefetch == 1


@pytest.mark.parametrize("depth", [0, 3])
def test_a_depth_cannot_be_both_stated_and_chosen(depth):
    with pytest.raises(ValueError, match=f"`prefetch` is set to {depth}"):
        Training(batch_size=8192, prefetch=depth, deep_prefetch=True)


@pytest.mark.parametrize("hbm_mib", [900, 40_000])
def test_the_training_of_a_plan_chooses_again_under_other_budgets(hbm_mib):
    earlier = plan(4000, deep_prefetch=True)
    assert earlier.training.prefetch == DEEP_PREFETCH
    hardware = Hardware(hbm=hbm_mib * 2**20, host="100GiB")
    assert make_plan(TABLES, hardware, earlier.training) == plan(hbm_mib, deep_prefetch=True)


def test_tables_that_fit_only_with_one_batch_ahead_get_that():
    with pytest.raises(DoesNotFitError):
        plan(900, prefetch=DEEP_PREFETCH)
    assert plan(900, deep_prefetch=True).training.prefetch == 1


def test_a_cache_too_small_for_a_shared_sweep_gets_no_deep_prefetch():
    pins = {table.name: Constraint(cache_fraction=0.02) for table in TABLES}
    hardware = Hardware(hbm="70GiB", host="100GiB")
    training = Training(batch_size=8192, deep_prefetch=True)
    assert make_plan(TABLES, hardware, training, constraints=pins).training.prefetch == 1


def test_more_memory_is_never_slower_across_the_change_of_depth():
    plans = [plan(mib, deep_prefetch=True) for mib in (900, 1300, 1800, 2500, 4000, 30_000)]
    assert {each.training.prefetch for each in plans} == {1, DEEP_PREFETCH}
    times = [each.step_ms for each in plans]
    assert times == sorted(times, reverse=True)
