"""The one function from raw columns to a model's inputs."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sharded_tbe.features.arrays import reading_column
from sharded_tbe.features.bags import Bags
from sharded_tbe.features.numbers import to_dense, transformed
from sharded_tbe.features.recipe import Recipe
from sharded_tbe.features.sparse import to_bags


class ModelInputs(NamedTuple):
    """What a model needs of some rows."""

    dense: np.ndarray  # float32 [rows, dense columns]
    sparse: list[Bags]  # One for each of the recipe's sparse features.


def convert(recipe: Recipe, raw: pa.RecordBatch) -> ModelInputs:
    """Follow a recipe. `raw` has its columns, of any Arrow type that can hold their values.

    Raises `BadValueError`, which has the column and the row of the first value that is of no use.
    """
    dense = np.empty((len(recipe.dense.columns), len(raw)), np.float32)
    for name, values in zip(recipe.dense.columns, dense, strict=True):
        with reading_column(name, raw[name]):
            values[:] = to_dense(raw[name], recipe.dense)
    sparse = []
    for feature in recipe.sparse:
        with reading_column(feature.column, raw[feature.column]):
            sparse.append(to_bags(raw[feature.column], feature))
    return ModelInputs(transformed(dense, recipe.dense).T.copy(), sparse)
