"""The hash of ids. Trained tables depend on it, so it must never change."""

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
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
    words = np.ndarray(len(data) + 1, "<u8", padded, strides=1)  # one starts at every byte

    def absorb(state: np.ndarray, at: np.ndarray, left: np.ndarray) -> np.ndarray:
        return mix(state ^ (words[at] & _MASKS.take(left, mode="clip")))

    hashes, done = lengths.astype(np.uint64) * GOLDEN, 0
    # The words that every string has need no selection of strings.
    common = max(int(lengths.min()), 1) if len(lengths) else 0
    while done < common:
        hashes = absorb(hashes, starts + done, lengths - done)
        done += 8
    longer = np.flatnonzero(lengths > done)
    while len(longer):
        hashes[longer] = absorb(hashes[longer], starts[longer] + done, lengths[longer] - done)
        done += 8
        longer = longer[lengths[longer] > done]
    return hashes


def remainder(values: np.ndarray, divisor: int) -> np.ndarray:
    """`values % divisor`, by way of numpy's vectorized division by a constant."""
    scalar = values.dtype.type(divisor)
    return (values - values // scalar * scalar).view(np.int64)
