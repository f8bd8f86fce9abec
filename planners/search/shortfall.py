"""What to tell a user whose tables do not fit."""

import math
from collections.abc import Callable

from planners.hardware import MAX_RANKS, Hardware
from planners.model.problem import Problem
from planners.search.search import Search
from planners.spec import format_bytes

PLENTY = 2**62


class DoesNotFitError(ValueError):
    """No plan keeps the budgets. The message says which is short, and what would fit."""


def shortfall(search: Search) -> DoesNotFitError:
    """Every remedy that the message offers has been planned with, and fits."""
    problem, given = search.problem, search.problem.hardware

    def fits(**budgets: int) -> bool:
        return search.fits(given.model_copy(update=budgets))

    most = problem.reserved + sum(
        max(o.hbm(o.shards.slot_bytes)[0].sum() for o in t) for t in search.options
    )
    everything = sum(max(shards.host.sum() for shards in menu) for menu in problem.menu)
    host = _least(given.host, everything, lambda size: fits(host=size))
    hbm = _least(given.hbm, most, lambda size: fits(hbm=size))
    remedies = [f"{k}: {format_bytes(v)}" for k, v in (("host", host), ("hbm", hbm)) if v]
    if host:
        short = _short("Host memory", "host", given.host, host)
    else:
        floor = _least(given.hbm, most, lambda size: fits(hbm=size, host=PLENTY)) or PLENTY
        if hbm and hbm < 2 * floor:  # More host memory would not help much.
            short = _short("HBM", "rank", given.hbm, hbm)
        else:
            host = _least(given.host, everything, lambda size: fits(hbm=floor, host=size)) or PLENTY
            short = _short("HBM", "rank", given.hbm, floor)
            short += " " + _short("Host memory", "host", given.host, host)
            remedies.insert(0, f"hbm: {format_bytes(floor)} and host: {format_bytes(host)}")
    if ranks := _enough_ranks(problem):
        remedies.append(f"{ranks} ranks ({given.local} a host)")

    least = [
        (min(o.hbm(o.shards.slot_bytes)[0].max() for o in options), table.name, pin.placements)
        for options, table, pin in zip(search.options, problem.tables, problem.pins, strict=True)
    ]
    sizes = [
        (t.rows * t.dim * (t.weight_bytes + 4 * t.element_states), t.name) for t in problem.tables
    ]
    hungry = [
        f"{name!r} {format_bytes(size)}" + (" (pinned to hbm)" if placements == ("hbm",) else "")
        for size, name, placements in sorted(least, reverse=True)[:3]
    ]
    if problem.training.dense_bytes:
        hungry.append(f"the dense model {format_bytes(problem.training.dense_bytes)}")
    largest = ", ".join(f"{n!r} {format_bytes(s)}" for s, n in sorted(sizes, reverse=True)[:3])
    return DoesNotFitError(
        f"the tables do not fit. {short}\n"
        f"They take {format_bytes(sum(s for s, _ in sizes))}; the largest: {largest}.\n"
        f"Even at their smallest, these take the most HBM on a rank: {', '.join(hungry)}.\n"
        f"They would fit with {', or with '.join(remedies)}."
    )


def _short(budget: str, unit: str, have: int, need: int) -> str:
    return (
        f"{budget} is short by {format_bytes(need - have)} on each {unit}: the budget is "
        f"{format_bytes(have)}, and they need {format_bytes(need)}."
    )


def _least(low: float, high: float, fits: Callable[[int], bool]) -> int | None:
    """The least budget that fits, to about 1%, as a number that `format_bytes` prints in full."""
    low, high = max(low, 1), _round_up(max(low, high, 1) * 1.05)
    if not fits(high):
        return None
    while (middle := _round_up(math.sqrt(low * high))) < high / 1.002:
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    return high


def _round_up(size: float) -> int:
    unit = 1024 ** min(4, max(0, int(math.log(size * 1.024, 1024))))
    step = max(1, unit * 10.0 ** (math.floor(math.log10(size / unit)) - 2))
    return int(math.ceil(size / step) * step)


def _enough_ranks(problem: Problem) -> int | None:
    """The first of 2, 4 and 8 times the hosts on which the tables fit."""
    given = problem.hardware
    if any(pin.ranks for pin in problem.pins):
        return None
    for ranks in (given.ranks * factor for factor in (2, 4, 8)):
        if ranks <= MAX_RANKS:
            more: Hardware = given.model_copy(
                update={"ranks": ranks, "ranks_per_host": given.local}
            )
            wider = Problem(
                problem.tables, more, problem.training, problem.profile, problem.constraints
            )
            if Search(wider).fits(more):
                return ranks
    return None
