from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

BOTH, GLOO, NCCL = ("gloo", "nccl"), ("gloo",), ("nccl",)


@dataclass(frozen=True)
class Case:
    run: Callable
    ranks: tuple
    backends: tuple


CASES = {}


def case(*variants, ranks=(2,), backends=BOTH):
    """Register a function of the `World`, once for each variant of its other arguments."""

    def register(function):
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            name = "-".join([function.__name__, *map(str, arguments)])
            assert name not in CASES
            CASES[name] = Case(partial(_call, function, arguments), ranks, backends)
        return function

    return register


def _call(function, arguments, world):
    function(world, *arguments)
