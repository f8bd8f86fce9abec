"""The search against enumeration, which knows nothing of options, prices or programs."""

import itertools

import numpy as np
import pytest

from planners import Constraint, DoesNotFitError, Hardware, TableSpec, Training, make_plan
from planners.model.problem import Choice, Problem

SHARES = (0.02, 0.15, 0.4, 0.7, 1)  # of the HBM still spare, that a cache may take


def small_problem(seed):
    random = np.random.default_rng(seed)
    ranks = int(random.choice([1, 2, 2, 3]))
    tables = [
        TableSpec(
            name=f"t{i}",
            rows=int(10 ** random.uniform(5.5, 7.5)),
            dim=int(random.choice([32, 64, 128])),
            ids_per_bag=float(10 ** random.uniform(0, 1.5)),
            skew=float(random.choice([0, 0.8, 1.05, 1.3])),
            row_states=1,
        )
        for i in range(5 if ranks == 1 else 3)
    ]
    size = sum(table.rows * table.dim * 4 for table in tables)
    hbm = int(size / ranks * random.uniform(0.15, 1.1)) + 10**8
    hardware = Hardware(hbm=hbm, host=int(size * random.uniform(0.7, 1.5)), ranks=ranks)
    pins = {table.name: Constraint(sharding=("table_wise", "row_wise")) for table in tables}
    return Problem(tables, hardware, Training(batch_size=4096), None, pins)


def enumerated_ms(problem):
    """The fastest of every layout and placement, with the spare HBM shared out on a grid."""
    hardware, best = problem.hardware, np.inf
    menus = [
        [
            Choice(shards, ranks, placement, 1e-9 if placement == "cached" else None)
            for shards in menu
            for ranks in shards.layout.sites(hardware)
            for placement in (("cached", "uvm") if shards.on_host else ("hbm",))
        ]
        for menu in problem.menu
    ]

    def per_rank(choices, figure):
        return sum(np.bincount(c.ranks, getattr(c.shards, figure), hardware.ranks) for c in choices)

    for choices in itertools.product(*menus):
        if per_rank(choices, "hbm").max() > hardware.hbm:
            continue
        if per_rank(choices, "host").sum() > hardware.host:
            continue
        if (per_rank(choices, "lookup_ms") + per_rank(choices, "exchange_ms")).max() > best:
            continue
        spare = np.array([hardware.hbm - rank.hbm_bytes for rank in problem.estimate(choices)[0]])
        cached = [i for i, choice in enumerate(choices) if choice.placement == "cached"]
        grids = [SHARES if len({choices[i].ranks for i in cached}) > 1 else (1,)] * len(cached)
        for shares in itertools.product(*grids[:-1], *[(1,)] * bool(cached)):
            sized, left = list(choices), spare.astype(float)
            for i, share in zip(cached, shares, strict=True):
                shards, ranks = choices[i].shards, list(choices[i].ranks)
                slot = max(
                    c.shards.slot_bytes
                    for c in choices
                    if c.shards.on_host and c.ranks == choices[i].ranks
                )
                slots = min(shards.rows[0], share * left[ranks].min() // slot - 1)
                left[ranks] -= max(slots, 0) * slot
                sized[i] = Choice(shards, tuple(ranks), "cached", max(slots / shards.rows[0], 1e-9))
            estimates = problem.estimate(sized)[0]
            if max(rank.hbm_bytes for rank in estimates) <= hardware.hbm:
                best = min(best, max(rank.step_ms for rank in estimates))
    return best


def planned_ms(problem):
    try:
        arguments = problem.tables, problem.hardware, problem.training
        return make_plan(*arguments, constraints=problem.constraints).step_ms
    except DoesNotFitError:
        return np.inf


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5])
def test_the_plan_is_within_two_percent_of_the_optimum(seed):
    problem = small_problem(seed)
    planned, optimum = planned_ms(problem), enumerated_ms(problem)
    assert planned <= 1.02 * optimum
    assert planned >= 0.9 * optimum, "the enumeration is too coarse to judge by"
