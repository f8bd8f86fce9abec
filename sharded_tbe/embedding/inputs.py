"""Turns a call's arguments into checked `Ids`, and names them so that a prefetch can be found."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sharded_tbe.kernels.layout import Ids, Layout, Segments, Sizes
from sharded_tbe.storage.buffers import Storage

MAX_IDS = 2**30 - 1  # and as many bags, in one call
_KEPT_SEGMENTS = 64


class Request(NamedTuple):
    ids: Ids
    scales: torch.Tensor | None
    given: tuple[torch.Tensor, torch.Tensor]
    sizes: Sizes

    def identity(self) -> Hashable:
        """Equal for the same memory, unchanged. None if a change could not be seen."""
        if self.given[0].is_inference() or self.given[1].is_inference():
            return None
        marks = [(t.data_ptr(), t.numel(), t.stride(0), t.dtype, t._version) for t in self.given]
        return (*marks, self.sizes)


class Reader:
    def __init__(self, layout: Layout, device: torch.device, names: Sequence[str] | None) -> None:
        self.layout, self.device = layout, device
        self.names = None if names is None else list(names)
        self.features = len(layout.features)
        self._segments: dict[Hashable, Segments] = {}

    def read(self, indices: Any, offsets: Any, scales: Any, sizes: Any) -> Request:
        given = indices, offsets
        if not isinstance(indices, torch.Tensor):
            if not hasattr(indices, "offsets") or offsets is not None:
                raise TypeError(
                    "expected tensors of indices and offsets, or a KeyedJaggedTensor alone, "
                    f"not a {type(indices).__name__}"
                )
            given = indices.values(), indices.offsets()
            indices, offsets, scales, sizes = self._unpack(indices, scales, sizes)
        self._check("indices", indices, (torch.int32, torch.int64))
        self._check("offsets", offsets, (torch.int32, torch.int64))
        if scales is not None:
            self._check(
                "per_sample_weights", scales, (torch.float32, torch.float16, torch.bfloat16)
            )
            if self.layout.pooling == "none":
                raise ValueError("per_sample_weights need pooling 'sum' or 'mean', not 'none'")
            if scales.numel() != indices.numel():
                raise ValueError(
                    f"per_sample_weights has {len(scales):,} values for {len(indices):,} indices"
                )
            scales = scales.float().contiguous()
        sizes = self._sizes(offsets.numel() - 1, sizes)
        if offsets.numel() == 1 and indices.numel():
            raise ValueError(f"offsets has no bags for the {len(indices):,} indices")
        ids = Ids(indices.contiguous(), offsets.contiguous(), self._segments_for(sizes))
        return Request(ids, scales, given, sizes)

    def _unpack(self, features: Any, scales: Any, sizes: Any) -> tuple[Any, Any, Any, Any]:
        keys = features.keys()
        if self.names is not None and keys != self.names:
            if missing := [name for name in self.names if name not in keys]:
                raise ValueError(f"the KeyedJaggedTensor lacks features {missing}; it has {keys}")
            features = features.permute([keys.index(name) for name in self.names])
        elif len(keys) != self.features:
            raise ValueError(
                f"the KeyedJaggedTensor has {len(keys)} features and the module {self.features}; "
                "pass feature_names to pick among them"
            )
        if sizes is None and features.variable_stride_per_key():
            sizes = features.stride_per_key_per_rank()
        if scales is None and self.layout.pooling != "none":
            scales = features.weights_or_none()
        return features.values(), features.offsets(), scales, sizes

    def _check(self, name: str, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes or tensor.dim() != 1:
            raise ValueError(
                f"{name} must have one dimension and type {' or '.join(map(str, dtypes))}, "
                f"not shape {tuple(tensor.shape)} and type {tensor.dtype}"
            )
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, and the module on {self.device}")
        if tensor.numel() > MAX_IDS:
            raise ValueError(f"{name} has {len(tensor):,} values; the limit is {MAX_IDS:,} a call")

    def _sizes(self, bags: int, sizes: Any) -> Sizes:
        if sizes is None:
            if bags < 0 or bags % self.features:
                raise ValueError(
                    f"offsets has {bags + 1:,} values, which is not features * batch + 1 "
                    f"for {self.features} features"
                )
            return bags // self.features
        name = "batch_size_per_feature_per_rank"
        lists = tuple(map(tuple, sizes.tolist() if isinstance(sizes, torch.Tensor) else sizes))
        if len(lists) != self.features or len(set(map(len, lists))) != 1 or not lists[0]:
            raise ValueError(f"{name} must hold {self.features} lists of one length, not {sizes}")
        if min(map(min, lists)) < 0 or sum(map(sum, lists)) != bags:
            raise ValueError(
                f"{name} must be sizes that add up to the {bags:,} bags of offsets, not {sizes}"
            )
        return lists

    def _segments_for(self, sizes: Sizes) -> Segments:
        # An upload is ordered only on the stream that made it, so each stream has its own.
        device = self.device
        key = sizes, device.type == "cuda" and torch._C._cuda_getCurrentRawStream(device.index)
        segments = self._segments.get(key)
        if segments is None:
            if len(self._segments) >= _KEPT_SEGMENTS:
                del self._segments[next(iter(self._segments))]
            segments = self._segments[key] = self.layout.segments(sizes, device)
        return segments


def read_counts(storage: Storage, counts: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys of the rows that `warm_cache` was given a count above 0 for, and those counts."""
    names = {table.name: number for number, table in enumerate(storage.tables)}
    keys, weights = [torch.empty(0, dtype=torch.int64)], [torch.empty(0)]
    for name, given in counts.items():
        if name not in names or storage.place(names[name]).entry < 0:
            raise ValueError(f"warm_cache: {name!r} is not one of the module's cached tables")
        place = storage.place(names[name])
        pair = given if isinstance(given, tuple) else (torch.arange(place.rows), given)
        ids, values = (torch.as_tensor(part).cpu() for part in pair)
        if ids.shape != values.shape or ids.dim() != 1:
            raise ValueError(
                f"warm_cache: table {name!r} has counts of shape {tuple(values.shape)} "
                f"for {ids.numel():,} rows"
            )
        if ((ids < 0) | (ids >= place.rows)).any():
            raise ValueError(f"warm_cache: table {name!r} has ids outside its {place.rows:,} rows")
        if not (values.isfinite() & (values >= 0)).all():
            raise ValueError(f"warm_cache: table {name!r} has negative or infinite counts")
        keys.append(ids[values > 0].long() + place.key)
        weights.append(values[values > 0].float())
    return torch.cat(keys).to(storage.device), torch.cat(weights).to(storage.device)
