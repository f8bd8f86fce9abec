"""The hash of ids. Trained tables depend on it, so it must never change."""

import numpy as np


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, applied in place to a uint64 array."""
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x
