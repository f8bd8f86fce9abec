"""Mean pooling of tables whose rows are split: ranks sum their rows, and the sum is divided here.

TorchRec's own division also hits the collection's tables that are not split by rows, passes over
grid-sharded ones, and fails on an empty batch.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


class MeanDivisor:
    """What each column of a collection's output is divided by."""

    def __init__(
        self,
        features: Mapping[str, str],
        names: Sequence[str],
        dims: Sequence[int],
        device: torch.device | None,
    ) -> None:
        """`names` and `dims` are the output's. `features` has the input key of each such mean."""
        self._keys = list(dict.fromkeys(features.values()))
        # Source 0 is a column of ones; the bag sizes of each key follow.
        sources = [1 + self._keys.index(features[n]) if n in features else 0 for n in names]
        columns = [source for source, dim in zip(sources, dims, strict=True) for _ in range(dim)]
        self._columns = torch.tensor(columns, device=device)

    @torch.no_grad()
    def __call__(self, features: KeyedJaggedTensor) -> torch.Tensor:
        sizes = features.lengths().clamp(min=1)
        if (weights := features.weights_or_none()) is not None and weights.is_floating_point():
            # TorchRec divides a weighted sum by the sum of its weights, and so do we.
            sizes = torch.ops.fbgemm.segment_sum_csr(1, features.offsets().int(), weights) + 1e-6
        bounds = itertools.pairwise(itertools.accumulate(features.stride_per_key(), initial=0))
        spans = dict(zip(features.keys(), bounds, strict=True))
        parts = [sizes[slice(*spans[key])] for key in self._keys]
        if features.variable_stride_per_key():
            keys, samples = features.inverse_indices()
            parts = [p[samples[keys.index(k)]] for k, p in zip(self._keys, parts, strict=True)]
        return torch.stack([torch.ones_like(parts[0]), *parts], dim=1)[:, self._columns]
