"""The hash of ids. Trained tables depend on it, so it must never change."""

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Strings are hashed this many at a time, so that the intermediate arrays stay in the CPU's cache.
_SLICE = 2**14
_LONG_BYTES = 256
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, applied in place to a uint64 array."""
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def hash_bytes(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A uint64 for each string `data[start : start + length]`.

    From h = length * GOLDEN, each little-endian 8-byte word, padded with zeros, gives
    h = mix(h ^ word). A string has at least one word.
    """
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    words = np.ndarray(len(data) + 1, "<u8", padded, strides=1)  # One starts at every byte.
    hashes = np.empty(len(starts), np.uint64)
    parts: list[slice] | list[np.ndarray]
    parts = [slice(first, first + _SLICE) for first in range(0, len(starts), _SLICE)]
    if len(parts) > 1 and lengths.max() > _LONG_BYTES:
        # A slice takes a pass for each word of its longest string, so long ones go together.
        by_length = np.argsort(lengths, kind="stable")
        parts = [by_length[part] for part in parts]
    for part in parts:
        hashes[part] = _hash_slice(words, starts[part], lengths[part])
    return hashes


def _hash_slice(words: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    def absorb(state: np.ndarray, at: np.ndarray, left: np.ndarray) -> np.ndarray:
        return mix(state ^ (words[at] & _MASKS.take(left, mode="clip")))

    hashes, done, shortest = lengths.astype(np.uint64) * GOLDEN, 0, int(lengths.min())
    # The words that every string has need no selection of strings, and whole ones need no mask.
    while done + 8 <= shortest:
        hashes ^= words[starts + done]
        hashes, done = mix(hashes), done + 8
    if done < max(shortest, 1):
        hashes, done = absorb(hashes, starts + done, lengths - done), done + 8
    longer = np.flatnonzero(lengths > done)
    while len(longer):
        hashes[longer] = absorb(hashes[longer], starts[longer] + done, lengths[longer] - done)
        done += 8
        longer = longer[lengths[longer] > done]
    return hashes


def remainder(values: np.ndarray, divisor: int | np.ndarray) -> np.ndarray:
    """`values % divisor`. One divisor for all goes by way of numpy's vectorized division."""
    if isinstance(divisor, np.ndarray):
        return (values % divisor.astype(values.dtype)).view(np.int64)
    scalar = values.dtype.type(divisor)
    return (values - values // scalar * scalar).view(np.int64)
