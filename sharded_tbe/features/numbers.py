"""Columns of labels and of dense values."""

import re
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe.features.arrays import cast, decoded, refuse, to_numpy
from sharded_tbe.features.recipe import DecimalMark, DenseRecipe
from sharded_tbe.features.text import Text, is_text

_WITH_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"


@lru_cache(maxsize=64)
def numbers_among(words: tuple[str, ...]) -> tuple[Decimal, ...]:
    """The values of those words that are numbers."""
    return tuple(Decimal(word) for word in words if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", word))


def to_labels(column: pa.Array, decimal: DecimalMark = ".") -> np.ndarray:
    """Float32 zeros and ones."""
    cause = "is not a label, which is 0 or 1"
    column = decoded(column)
    if is_text(column):
        text = Text.of(column).trimmed()
        column = _with_decimal_point(text.nonempty(), decimal)
        if text.may_start_with("tTfF"):
            for word, digit in ("true", "1"), ("false", "0"):
                column = pc.if_else(pc.equal(pc.ascii_lower(column), word), digit, column)
    labels = to_numpy(cast(column, pa.float64(), cause))
    refuse(column, (labels != 0) & (labels != 1), cause)
    return labels.astype(np.float32)


def to_dense(column: pa.Array, recipe: DenseRecipe) -> np.ndarray:
    """Float32 values, with NaN for missing ones."""
    column = decoded(column)
    if is_text(column):
        text = Text.of(column).trimmed().without(recipe.missing)
        column = _with_decimal_point(text.nonempty(), recipe.decimal)
    cause = "is not a number (see data.missing and data.decimal)"
    values = to_numpy(cast(column, pa.float32(), cause))
    refuse(column, np.isinf(values), "is out of float32's range")
    for number in numbers_among(recipe.missing):
        values = np.where(values == np.float32(float(number)), np.float32("nan"), values)
    return values


def transformed(values: np.ndarray, recipe: DenseRecipe) -> np.ndarray:
    """The model's input, given an array of the results of `to_dense`, which this overwrites."""
    values.view(np.int32)[...] *= ~np.isnan(values)  # This turns NaN into 0 without a branch.
    if recipe.transform == "log":
        np.copysign(np.log1p(np.abs(values)), values, out=values)
    return values


def _with_decimal_point(text: pa.Array, decimal: DecimalMark) -> pa.Array:
    if decimal == ".":
        return text
    grouped = pc.match_substring_regex(text, _WITH_THOUSANDS)
    text = pc.if_else(grouped, pc.replace_substring(text, ".", ""), text)
    return pc.replace_substring(text, ",", ".")
