"""More memory never gives a slower plan."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from planners import Constraint, Hardware, TableSpec, Training, make_plan
from planners.model.problem import Problem
from planners.search.catalog import OptionCatalog
from planners.search.planning import PlanFinder
from tests.planners.search.problems import FOR_JOBS

pytestmark = pytest.mark.slow

# Of two plans within 0.1% of the fastest, the planner takes the simpler one.
SAME_SPEED = 1.002


def random_problem(seed, count, ranks, local):
    random = np.random.default_rng(seed)
    tables = [
        TableSpec(
            name=f"t{i}",
            rows=int(10 ** random.uniform(3, 8)),
            dim=int(random.choice([32, 64, 128])),
            ids_per_bag=float(10 ** random.uniform(0, 1.5)),
            skew=float(random.choice([0, 0.8, 1.05, 1.3])),
            row_states=1,
            dynamic=bool(random.random() < 0.1),
        )
        for i in range(count)
    ]
    pins = {table.name: Constraint(sharding=FOR_JOBS) for table in tables} if seed % 2 else {}
    pins["t0"] = Constraint(placement=[None, None, "uvm", "cached"][seed % 4])
    training = Training(
        batch_size=int(random.choice([512, 8192])),
        prefetch=int(random.random() < 0.8) * (1 if seed % 3 else 11),
        cache_policy=str(random.choice(["lfu", "lru"])),
    )
    return tables, Hardware(hbm=0, host=0, ranks=ranks, ranks_per_host=local), training, pins


@settings(max_examples=8)
# With more HBM these tables all fit there, but a deep prefetch and one cache still balance better.
@example(seed=129, count=7, topology=(3, 3), hbm=[0.787, 1.254], host=1, chooses_depth=True)
# The `uvm` table uses its neighbours' slots, so more of those only cost the time to scan them.
@example(seed=31906, count=30, topology=(3, 3), hbm=[0.5, 0.75], host=1, chooses_depth=False)
@given(
    seed=st.integers(0, 10**6),
    count=st.sampled_from([3, 7, 30]),
    topology=st.sampled_from([(1, 1), (3, 3), (4, 2), (16, 8)]),
    hbm=st.lists(st.floats(0.03, 1.6), min_size=5, max_size=5, unique=True),
    host=st.floats(0.2, 1),
    chooses_depth=st.booleans(),
)
def test_more_memory_of_either_kind_is_never_slower(
    seed, count, topology, hbm, host, chooses_depth
):
    tables, hardware, training, pins = random_problem(seed, count, *topology)
    if chooses_depth:
        training = training.model_copy(update={"prefetch": 1, "deep_prefetch": True})
    finder = PlanFinder(Problem(tables, hardware, training, None, pins))
    size = sum(4 * table.rows * table.dim for table in tables)

    def step_ms(hbm_share, host_share):
        budgets = {
            "hbm": int(hbm_share * size / hardware.ranks) + 2**27,
            "host": int(host_share * size / hardware.hosts),
        }
        plan = finder.plan(hardware.model_copy(update=budgets))
        # A plan that barely fits says so, and is outside the promise.
        return plan.step_ms if plan and not plan.barely_fits else np.inf

    times = np.array([[step_ms(a, b) for a in [*sorted(hbm), 1000]] for b in (host, 1000)])
    best_with_less = np.minimum.accumulate(np.minimum.accumulate(times, 0), 1)
    assert np.isfinite(times[-1, -1])
    assert (times <= SAME_SPEED * best_with_less).all(), times


def test_a_plan_is_what_a_search_made_for_other_budgets_finds():
    """So the property above, which uses one search for all budgets, holds for `make_plan`."""
    tables, hardware, training, pins = random_problem(1, 12, 4, 2)
    budgets = hardware.model_copy(update={"hbm": 2**31, "host": 2**36})
    found = PlanFinder(Problem(tables, hardware, training, None, pins)).plan(budgets)
    plan = make_plan(tables, budgets, training, constraints=pins)
    assert any(table.placement == "cached" for table in plan.tables.values())
    assert plan.ranks == found.ranks


def test_an_arrangement_in_hbm_that_the_deep_search_finds_keeps_a_prefetch_of_one():
    speed_ups = []
    for seed in 16, 64, 68, 84:
        tables, hardware, training, pins = random_problem(seed, 7, 4, 2)
        ample = hardware.model_copy(update={"hbm": 2**45, "host": 2**45})
        stated, chosen = (
            make_plan(tables, ample, training.model_copy(update=depth), constraints=pins)
            for depth in ({"prefetch": 1}, {"prefetch": 1, "deep_prefetch": True})
        )
        assert {table.placement for table in chosen.tables.values()} == {"hbm"}
        assert chosen.training.prefetch == 1
        speed_ups.append(stated.step_ms / chosen.step_ms)
    assert min(speed_ups) >= 1 and max(speed_ups) > 1.01


def test_an_arrangement_that_lends_slots_to_a_uvm_table_is_not_passed_over():
    tables, hardware, training, _ = random_problem(85, 14, 1, 1)
    pins = {table.name: Constraint(sharding=FOR_JOBS) for table in tables}
    pins["t6"] = Constraint(placement="uvm")
    size = sum(4 * table.rows * table.dim for table in tables)
    budgets = ({"hbm": int(share * size) + 2**27, "host": size} for share in (0.3, 0.4))
    less, more = (
        make_plan(tables, hardware.model_copy(update=each), training, constraints=pins)
        for each in budgets
    )
    assert more.step_ms <= SAME_SPEED * less.step_ms


def test_a_catalog_at_another_depth_equals_one_made_for_that_depth():
    tables, hardware, training, pins = random_problem(3, 12, 4, 2)
    shallow, deep = (
        Problem(tables, hardware, training.model_copy(update={"prefetch": depth}), None, pins)
        for depth in (1, 11)
    )
    first = OptionCatalog(shallow)
    derived, afresh = first.at_depth(deep), OptionCatalog(deep)
    arrays = [name for name, value in vars(afresh).items() if isinstance(value, np.ndarray)]
    for name in arrays:
        np.testing.assert_array_equal(getattr(derived, name), getattr(afresh, name), name)
    assert (derived.hbm_bytes > first.hbm_bytes).all()
