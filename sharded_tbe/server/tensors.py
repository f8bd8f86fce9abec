"""The values of a batch's inputs, as one Arrow array for each input."""

from collections.abc import Collection, Sequence
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from sharded_tbe.features.arrays import BadValueError, cast, to_numpy
from sharded_tbe.features.bags import offsets_of
from sharded_tbe.server.protocol import BYTES, NUMBER_TYPES, Form, Input, Request
from sharded_tbe.server.refusals import RequestError
from sharded_tbe.server.strings import decode_strings

VALUES, LENGTHS = ".values", ".lengths"  # The endings of the two inputs that hold lists.
# The Python types that JSON may give for each kind of numpy type. Null is a missing value.
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool, NoneType},
    "i": {int, NoneType},
    "u": {int, NoneType},
    "f": {float, int, NoneType},
}


class JoinedInputs:
    """The inputs of requests that have the same forms, one request after another.

    `id_inputs` are those that hold ids.
    """

    def __init__(self, requests: Sequence[Request], id_inputs: Collection[str]) -> None:
        self._parts = {
            name: [request.inputs[name] for request in requests] for name in requests[0].inputs
        }
        self._arrays: dict[str, pa.Array] = {}
        binary_text = {}
        for name, parts in self._parts.items():
            form = parts[0].form
            if not form.is_binary:
                self._arrays[name] = _from_json(form, parts)
            elif form.datatype == BYTES:
                binary_text[name] = parts
            else:
                self._arrays[name] = _from_binary_numbers(form, parts)
        self._arrays |= _from_binary_text(binary_text)
        for name in id_inputs:
            if self._parts[name][0].form.datatype.startswith("FP"):
                _refuse_rounded_ids(self._arrays[name], self._parts[name])

    def column(self, name: str, *, holds_lists: bool) -> pa.Array:
        """A value or a list for each row, from the input `name` or the two that hold its lists.

        The shape `[rows, 1]` gives lists only if the column `holds_lists`.
        """
        if name not in self._arrays:
            return pa.ListArray.from_arrays(self._list_offsets(name), self._arrays[name + VALUES])
        parts = self._parts[name]
        width = parts[0].form.width
        if width == 1 and not (holds_lists and parts[0].form.is_matrix):
            return self._arrays[name]
        offsets = np.arange(sum(part.length for part in parts) + 1) * width
        return pa.ListArray.from_arrays(offsets, self._arrays[name])

    def _list_offsets(self, name: str) -> np.ndarray:
        lengths, values = self._arrays[name + LENGTHS], self._arrays[name + VALUES]
        counts = lengths.to_numpy(zero_copy_only=False)
        if lengths.null_count or (counts < 0).any():
            raise RequestError(f"input {name + LENGTHS!r} has a length that is negative or null")
        if not (counts > len(values)).any():  # So their sum cannot overflow.
            offsets = offsets_of(counts.astype(np.int64))
            # Each request's lengths must add up by themselves, or it would take another's ids.
            row_ends = np.cumsum([part.length for part in self._parts[name + LENGTHS]])
            value_ends = np.cumsum([part.length for part in self._parts[name + VALUES]])
            if np.array_equal(offsets[row_ends], value_ends):
                return offsets
        raise RequestError(
            f"input {name + LENGTHS!r} adds up to {sum(counts.tolist()):,}, but "
            f"{name + VALUES!r} has {len(values):,} values"
        )


def _json_values(parts: list[Input]) -> list[Any]:
    values: list[Any] = []
    for part in parts:
        values += part.content
    return values


def _from_json(form: Form, parts: list[Input]) -> pa.Array:
    values = _json_values(parts)
    if (array := _typed(values, form.datatype)) is not None:
        return array
    low, high = 0, len(values)  # Bisect for the first value that does not fit.
    while high - low > 1:
        middle = (low + high) // 2
        if _typed(values[low:middle], form.datatype) is None:
            high = middle
        else:
            low = middle
    raise RequestError(
        f"input {form.name!r}: data[{low}] is {values[low]!r:.60}, which is not {form.datatype}"
    )


def _typed(values: list[Any], datatype: str) -> pa.Array | None:
    """JSON's values as an array, or None if any is not of the datatype."""
    try:
        if datatype == BYTES:
            return pa.array(values, pa.string())
        dtype = NUMBER_TYPES[datatype]
        # Arrow and numpy would cut 1.5 to an integer, and read "1" and true as numbers.
        if not _JSON_TYPES[dtype.kind].issuperset(map(type, values)):
            return None
        if dtype.kind != "f":
            return pa.array(values, pa.from_numpy_dtype(dtype))
        with np.errstate(over="raise"):
            return pa.array(np.array(values, dtype))
    except (pa.ArrowException, ArithmeticError, TypeError):
        return None


def _refuse_rounded_ids(array: pa.Array, parts: list[Input]) -> None:
    """Raise for an id that its floating-point datatype has changed, or may have."""
    form, values = parts[0].form, to_numpy(array)
    # From this number on, neighbouring integers share a float.
    is_rounded = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    given = [] if form.is_binary else _json_values(parts)
    if given:
        sent = np.array(given, np.float64)
        # No float is exactly 0.1, but the nearest is spelt so, and an id is its spelling.
        inexact = np.flatnonzero((sent != values) & ~np.isnan(sent))
        spelt = to_numpy(array.take(inexact).cast(pa.string()).cast(pa.float64()))
        is_rounded[inexact] |= spelt != sent[inexact]
    if is_rounded.any():
        index = int(is_rounded.argmax())
        value = given[index] if given else float(values[index])
        raise RequestError(
            f"input {form.name!r}: data[{index}] is {value!s:.60}, which has too many digits for "
            f"{form.datatype} to be an exact id. Send ids as INT64 or BYTES"
        )


def _from_binary_numbers(form: Form, parts: list[Input]) -> pa.Array:
    data = b"".join([part.content for part in parts])
    if form.datatype == "BOOL":
        return pa.array(np.frombuffer(data, np.uint8) != 0)
    return pa.array(np.frombuffer(data, NUMBER_TYPES[form.datatype]))


def _from_binary_text(inputs: dict[str, list[Input]]) -> dict[str, pa.Array]:
    """Decode all of these inputs in one call, whose fixed cost is that of thousands of strings."""
    try:
        text = _decode_text([part for parts in inputs.values() for part in parts])
    except BadValueError:
        for name, parts in inputs.items():
            try:
                _decode_text(parts)
            except BadValueError as error:
                raise RequestError(f"input {name!r}: {error}") from None
        raise
    arrays, start = {}, 0
    for name, parts in inputs.items():
        count = sum([part.length for part in parts]) * parts[0].form.width
        arrays[name] = text.slice(start, count)
        start += count
    return arrays


def _decode_text(parts: list[Input]) -> pa.Array:
    counts = [part.length * part.form.width for part in parts]
    strings = decode_strings([part.content for part in parts], counts)
    if strings is None:
        raise BadValueError(
            f"its bytes are not {sum(counts):,} strings, each after its length in 4 little-endian "
            "bytes"
        )
    return cast(strings, pa.string(), "is not UTF-8 text")
