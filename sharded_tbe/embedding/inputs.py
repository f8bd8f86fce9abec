"""Checks a call's arguments, for training and serving alike, and turns them into `Ids`."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from sharded_tbe._util.compat import current_stream_handle
from sharded_tbe.errors import InvalidStateError, InvalidTypeError, InvalidValueError
from sharded_tbe.kernels.batch import BatchSizes, Ids, Segments, cut_into_segments
from sharded_tbe.kernels.layout import Layout

ID_TYPES = (torch.int32, torch.int64)
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_IDS = 2**30 - 1  # In one call, and as many bags.
_KEPT_SEGMENTS = 64


def check_vector(name: str, tensor: Any, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidTypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes or tensor.dim() != 1:
        raise InvalidValueError(
            f"{name} must have one dimension and type {' or '.join(map(str, dtypes))}, "
            f"not shape {tuple(tensor.shape)} and type {tensor.dtype}"
        )


def given_tensors(indices: Any, offsets: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The caller's own indices and offsets, by which a prefetch is matched."""
    is_plain = isinstance(indices, torch.Tensor)
    return (indices, offsets) if is_plain else (indices.values(), indices.offsets())


class Arguments(NamedTuple):
    """A batch in FBGEMM's layout, whose shapes and types agree with each other."""

    indices: torch.Tensor
    offsets: torch.Tensor
    sample_weights: torch.Tensor | None
    sizes: BatchSizes


class InputFormat(NamedTuple):
    """What a module expects of a call."""

    feature_count: int
    feature_names: list[str] | None  # Picked from a `KeyedJaggedTensor`. None takes all, in order.
    pooled: bool

    def check(self, indices: Any, offsets: Any, sample_weights: Any, sizes: Any) -> Arguments:
        """Take the arguments of `forward`, of which `indices` may be a `KeyedJaggedTensor`."""
        if not isinstance(indices, torch.Tensor):
            if not hasattr(indices, "variable_stride_per_key") or offsets is not None:
                raise InvalidTypeError(
                    "expected tensors of indices and offsets, or a KeyedJaggedTensor alone, "
                    f"not a {type(indices).__name__}"
                )
            features = self._pick(indices)
            indices, offsets = features.values(), features.offsets()
            if sizes is None and features.variable_stride_per_key():
                sizes = features.stride_per_key_per_rank()
            if sample_weights is None and self.pooled:
                sample_weights = features.weights_or_none()
        check_vector("indices", indices, ID_TYPES)
        check_vector("offsets", offsets, ID_TYPES)
        if sample_weights is not None:
            self._check_sample_weights(sample_weights, indices.numel())
        bags = offsets.numel() - 1
        sizes = self._one_size(bags) if sizes is None else self._variable_sizes(bags, sizes)
        if not bags and indices.numel():
            raise InvalidValueError(f"offsets has no bags for the {len(indices):,} indices")
        return Arguments(indices, offsets, sample_weights, sizes)

    def _pick(self, features: Any) -> Any:
        keys, names = features.keys(), self.feature_names
        if names is not None and keys != names:
            if missing := [name for name in names if name not in keys]:
                raise InvalidValueError(
                    f"the KeyedJaggedTensor lacks features {missing}; it has {keys}"
                )
            return features.permute([keys.index(name) for name in names])
        if len(keys) != self.feature_count:
            raise InvalidValueError(
                f"the KeyedJaggedTensor has {len(keys)} features and the module "
                f"{self.feature_count}; pass feature_names to pick among them"
            )
        return features

    def _check_sample_weights(self, weights: Any, ids: int) -> None:
        check_vector("per_sample_weights", weights, (*FLOAT_TYPES, torch.float64))
        if not self.pooled:
            raise InvalidValueError("per_sample_weights need pooling 'sum' or 'mean', not 'none'")
        if weights.numel() != ids:
            raise InvalidValueError(
                f"per_sample_weights has {len(weights):,} values for {ids:,} indices"
            )

    def _one_size(self, bags: int) -> int:
        if bags < 0 or bags % self.feature_count:
            raise InvalidValueError(
                f"offsets has {bags + 1:,} values, which is not features * batch + 1 "
                f"for {self.feature_count} features"
            )
        return bags // self.feature_count

    def _variable_sizes(self, bags: int, sizes: Any) -> BatchSizes:
        name = "batch_size_per_feature_per_rank"
        lists = tuple(map(tuple, sizes.tolist() if isinstance(sizes, torch.Tensor) else sizes))
        if len(lists) != self.feature_count or len(set(map(len, lists))) != 1 or not lists[0]:
            raise InvalidValueError(
                f"{name} must hold {self.feature_count} lists of one length, not {sizes}"
            )
        if min(map(min, lists)) < 0 or sum(map(sum, lists)) != bags:
            raise InvalidValueError(
                f"{name} must be sizes that add up to the {bags:,} bags of offsets, not {sizes}"
            )
        return lists


class Request(NamedTuple):
    """One call of `forward` or `prefetch`, ready for the kernels."""

    ids: Ids
    sample_weights: torch.Tensor | None  # In fp32.
    given: tuple[torch.Tensor, ...]  # The caller's own indices and offsets.
    sizes: BatchSizes
    may_insert: bool = False  # Whether dynamic tables learn its ids, should it train.

    def identity(self) -> Hashable:
        """Equal for the same memory, unchanged. None if torch does not count its changes."""
        marks: list[Hashable] = [self.sizes]
        for tensor in self.given:
            if tensor.is_inference():
                return None
            marks += tensor.data_ptr(), tensor.numel(), tensor.stride(), tensor.dtype
            marks.append(tensor._version)
        return tuple(marks)


class InputParser:
    """Turns a training module's calls into requests, and keeps the segments of recent sizes."""

    def __init__(self, layout: Layout, device: torch.device, names: Sequence[str] | None) -> None:
        self._layout = layout
        self._device = device
        self._gpu = device.index if device.type == "cuda" else None
        self.format = InputFormat(
            feature_count=len(layout.feature_tables),
            feature_names=None if names is None else list(names),
            pooled=layout.pooling != "none",
        )
        self._segments: dict[tuple[BatchSizes, int | None], Segments] = {}
        self._captured_segments: dict[BatchSizes, Segments] = {}  # Graphs have their addresses.

    def parse(
        self, indices: Any, offsets: Any, sample_weights: Any, sizes: Any, is_captured: bool = False
    ) -> Request:
        checked = self.format.check(indices, offsets, sample_weights, sizes)
        given = given_tensors(indices, offsets)
        self._check_place("indices", checked.indices)
        self._check_place("offsets", checked.offsets)
        if (sample_weights := checked.sample_weights) is not None:
            self._check_place("per_sample_weights", sample_weights)
            sample_weights = sample_weights.float().contiguous()
        find_segments = self._segments_for_graph if is_captured else self._segments_for
        segments = find_segments(checked.sizes)
        ids = Ids(checked.indices.contiguous(), checked.offsets.contiguous(), segments)
        return Request(ids, sample_weights, given, checked.sizes)

    def _check_place(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device != self._device:
            raise InvalidValueError(
                f"{name} is on {tensor.device}, and the module on {self._device}"
            )
        if tensor.numel() > MAX_IDS:
            raise InvalidValueError(
                f"{name} has {len(tensor):,} values; the limit is {MAX_IDS:,} per call"
            )

    def _segments_for(self, sizes: BatchSizes) -> Segments:
        # An upload is ordered only on the stream that made it, so each stream has its own.
        key = sizes, None if self._gpu is None else current_stream_handle(self._gpu)
        segments = self._segments.get(key)
        if segments is None:
            if len(self._segments) >= _KEPT_SEGMENTS:
                del self._segments[next(iter(self._segments))]
            segments = self._segments[key] = cut_into_segments(self._layout, sizes, self._device)
        return segments

    def _segments_for_graph(self, sizes: BatchSizes) -> Segments:
        """Nothing can be uploaded during a capture, so this takes what a warm-up has left."""
        if sizes not in self._captured_segments:
            found = [each for (known, _), each in self._segments.items() if known == sizes]
            if not found:
                raise InvalidStateError(
                    f"warm up before the capture: the module has had no batch of size {sizes} yet"
                )
            found[0].is_fixed = True
            self._captured_segments[sizes] = found[0]
        return self._captured_segments[sizes]
