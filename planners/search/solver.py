"""A sparse mixed-integer linear program, which HiGHS solves. It knows nothing of tables."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from planners.model.popularity import Array

Indices = NDArray[np.intp]

# There is no limit on time, because the same inputs must give the same plan.
_LIMITS = {"mip_rel_gap": 0.005, "node_limit": 100}


class LinearProgram:
    """Variables that are at least 0, and constraints on their weighted sums, added in blocks."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._highest_values: list[float] = []
        self._is_integer: list[bool] = []
        self._lowest_sums: list[float] = []
        self._highest_sums: list[float] = []
        self._terms: list[Array] = []

    def add_variables(
        self, costs: Iterable[float], highest: float = 1, integer: bool = False
    ) -> Indices:
        """Add one variable for each of `costs`, its weight in the objective."""
        first = len(self._costs)
        self._costs.extend(costs)
        count = len(self._costs) - first
        self._highest_values += [highest] * count
        self._is_integer += [integer] * count
        return np.arange(first, first + count)

    def add_constraints(self, count: int, lowest: float = -np.inf, *, highest: float) -> Indices:
        """Add `count` sums that must stay in a range. `add_terms` says what they add up."""
        first = len(self._lowest_sums)
        self._lowest_sums += [lowest] * count
        self._highest_sums += [highest] * count
        return np.arange(first, first + count)

    def add_terms(self, constraints: ArrayLike, variables: ArrayLike, weights: ArrayLike) -> None:
        """Add weighted variables to the sums of `constraints`. The arguments are broadcast."""
        terms = np.empty((3, *np.broadcast(constraints, variables, weights).shape))
        for row, values in enumerate((constraints, variables, weights)):
            terms[row] = values
        self._terms.append(terms.reshape(3, -1))

    def solve(self, any_solution: bool = False) -> Array | None:
        """The variables' values at the least cost found, or None if no solution was found."""
        constraints, variables, weights = np.concatenate(self._terms, axis=1)
        matrix = coo_array(
            (weights, (constraints.astype(np.int32), variables.astype(np.int32))),
            shape=(len(self._lowest_sums), len(self._costs)),
        )
        return milp(
            np.zeros(len(self._costs)) if any_solution else self._costs,
            integrality=self._is_integer,
            bounds=Bounds(0, self._highest_values),
            constraints=LinearConstraint(matrix.tocsc(), self._lowest_sums, self._highest_sums),
            options=dict(_LIMITS),
        ).x
