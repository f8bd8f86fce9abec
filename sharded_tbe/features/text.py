"""Columns of text. Most need no cleaning, which a look at their bytes shows at little cost."""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe.features.arrays import cast, refuse, to_numpy

NO_TEXT = pa.scalar(None, pa.string())


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


class Text:
    """An Arrow array of strings, and what its bytes show."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array
        _, offset_buffer, data = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, len(array) + 1, 4 * array.offset)
        self.data = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        # Value i is `data[offsets[i] : offsets[i + 1]]`.
        self.offsets = np.subtract(offsets, offsets[0], dtype=np.int64)

    @staticmethod
    def of(column: pa.Array) -> "Text":
        """The values of a column of any flat type. Whole floats are written as integers."""
        if not pa.types.is_floating(column.type):
            return Text(cast(column, pa.string(), "cannot be an id"))
        values = to_numpy(column)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse(column, np.abs(values) > exact, "is too large for a float to be an exact id")
        whole = values == np.floor(values)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64))
        others = pa.array(values, mask=whole | np.isnan(values))
        return Text(pc.if_else(whole, integers.cast(pa.string()), others.cast(pa.string())))

    @cached_property
    def first_bytes(self) -> np.ndarray:
        """The first byte of each value. An empty value has that of a neighbour."""
        return self.data.take(self.offsets[:-1], mode="clip") if len(self.data) else self.data

    @property
    def is_ascii(self) -> bool:
        return self._lowest >= 0

    def has_any(self, characters: str) -> bool:
        """Whether any value holds one of these ASCII characters."""
        codes = [code for code in characters.encode() if code >= self._lowest]
        return any((self.data == code).any() for code in codes)

    def may_start_with(self, words: Iterable[str]) -> bool:
        """False only if no value starts with any of `words`."""
        firsts = self.first_bytes.tobytes()
        return any(code in firsts for code in {word.encode()[0] for word in words if word})

    def trimmed(self) -> "Text":
        """Without white space around the values."""
        if self._lowest > ord(" "):
            return self
        return Text(pc.utf8_trim_whitespace(self.array))

    def find(self, words: Collection[str]) -> pa.Array | None:
        """Which values are among `words`, or None if none is."""
        if not self.may_start_with(words):
            return None
        found = pc.is_in(self.array, pa.array(words, pa.string()))
        return found if found.true_count else None

    def without(self, words: Collection[str]) -> "Text":
        """With null in place of `words`."""
        found = self.find(words)
        return self if found is None else Text(pc.if_else(found, NO_TEXT, self.array))

    def nonempty(self) -> pa.Array:
        """The array, with null in place of empty values."""
        is_empty = self.offsets[1:] == self.offsets[:-1]
        if not self.array.null_count and not is_empty.any():
            return self.array
        validity = pc.and_(self.array.is_valid(), pa.array(~is_empty))
        if validity.false_count == self.array.null_count:
            return self.array
        return pc.if_else(validity, self.array, NO_TEXT)

    @cached_property
    def _lowest(self) -> int:
        """The lowest byte as a signed number, so that one beyond ASCII makes it negative."""
        return int(self.data.view(np.int8).min(initial=127))
