"""Translate TorchRec's `fused_params` into the arguments of `TableBatchedEmbedding`."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sharded_tbe import optim
from sharded_tbe._util.checks import check_count
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import MAX_ACCUMULATE, Placement, Policy
from sharded_tbe.tables import BoundsCheck, Cache

# The compute kernel that stands for each placement in a TorchRec plan.
COMPUTE_KERNELS: dict[Placement, str] = {
    "hbm": "fused",
    "uvm": "fused_uvm",
    "cached": "fused_uvm_caching",
}
PLACEMENTS = {kernel: placement for placement, kernel in COMPUTE_KERNELS.items()}
DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
POLICIES: dict[str, Policy] = {"LRU": "lru", "LFU": "lfu"}
BOUNDS_CHECKS: dict[str, BoundsCheck] = {
    "FATAL": "fatal",
    "V2_FATAL": "fatal",
    "WARNING": "warning",
    "V2_WARNING": "warning",
    "IGNORE": "ignore",
    "V2_IGNORE": "ignore",
    "NONE": "ignore",
}
DECAY_MODES = {"NONE": None, "L2": "l2", "DECOUPLE": "decoupled"}
HYPERPARAMETERS = ("eps", "beta1", "beta2", "weight_decay", "momentum", "eta", "max_norm")
WAYS = 32  # The slots in one of FBGEMM's cache sets.

# Keys that TorchRec adds or consumes itself.
OF_TORCHREC = {
    "_batch_key",
    "use_one_tbe_per_table",
    "embedding_table_index_type",
    "embedding_table_offset_type",
}
# Keys that only tune FBGEMM's speed, memory or logging, and so change no result.
WITHOUT_EFFECT = {
    "cache_reserved_memory",
    "embedding_shard_info",
    "gather_uvm_cache_stats",
    "multipass_prefetch_config",
    "prefetch_pipeline",
    "record_cache_metrics",
    "stats_reporter_config",
    "table_names",
    "tbe_input_multiplexer_config",
    "use_experimental_tbe",
    "uvm_host_mapped",
    "uvm_non_rowwise_momentum",
}
# FBGEMM's features that we lack, and the value that leaves each off.
ONLY_OFF = {"enable_raw_embedding_streaming": False, "is_qr_tbe": False}


@dataclass(frozen=True, kw_only=True)
class SharderOptions:
    """Arguments of `TableBatchedEmbedding` that FBGEMM lacks; every module gets them."""

    accumulate: int = 1
    cache: Cache = dataclasses.field(default_factory=Cache)
    host_dir: str | Path | None = None
    seed: int | None = None
    stats_interval: int = 100
    stats_reporter: Callable[[Any], object] | None = None
    check_accesses: bool = False
    grad_scaler: torch.amp.GradScaler | None = None

    def __post_init__(self) -> None:
        check_count("accumulate", self.accumulate, 1, MAX_ACCUMULATE)


@dataclass(frozen=True)
class FusedParams:
    """What one table's `fused_params` ask for."""

    optimizer: optim.Optimizer
    may_decay: bool  # Without a `weight_decay_mode`, rowwise Adagrad ignores its `weight_decay`.
    weights_dtype: torch.dtype
    output_dtype: torch.dtype
    stochastic_rounding: bool
    bounds_check: BoundsCheck
    placement: Placement
    cache_fraction: float | None
    cache_changes: dict[str, Any]  # To the fields of `SharderOptions.cache`.


def read_fused_params(
    table: str, data_type: Any, kernel: str, fused_params: Mapping[str, Any] | None
) -> FusedParams:
    """Read one table's settings; one that cannot be honoured is an error that names it."""
    params = {
        key: value
        for key, value in (fused_params or {}).items()
        if value is not None
        and key not in OF_TORCHREC | WITHOUT_EFFECT
        and not (key in ONLY_OFF and value == ONLY_OFF[key])
    }
    try:
        placement = _choose("compute_kernel", kernel, PLACEMENTS)
        if params.pop("enforce_hbm", False):
            placement = "hbm"
        dtype = _choose("data_type", data_type, DTYPES)
        _choose(
            "cache_precision",
            params.pop("cache_precision", data_type),
            {name: d for name, d in DTYPES.items() if d == dtype or placement != "cached"},
        )
        fraction = params.pop("cache_load_factor", None)
        if placement == "cached" and fraction is not None and not 0 < fraction <= 1:
            raise InvalidValueError(
                f"cache_load_factor must be above 0 and at most 1, not {fraction}"
            )
        cache_changes = _pop_cache_changes(params)
        optimizer, may_decay = _pop_optimizer(params)
        settings = FusedParams(
            optimizer=optimizer,
            may_decay=may_decay,
            weights_dtype=dtype,
            output_dtype=_choose("output_dtype", params.pop("output_dtype", "FP32"), DTYPES),
            stochastic_rounding=params.pop("stochastic_rounding", True),
            bounds_check=_choose(
                "bounds_check_mode", params.pop("bounds_check_mode", "WARNING"), BOUNDS_CHECKS
            ),
            placement=placement,
            cache_fraction=fraction if placement == "cached" else None,
            cache_changes=cache_changes if placement == "cached" else {},
        )
        if params:
            raise InvalidValueError(
                f"unknown or unsupported fused_params: {', '.join(sorted(params))}"
            )
    except InvalidValueError as error:
        raise InvalidValueError(f"table {table!r}: {error}") from None
    return settings


def _choose(key: str, value: Any, choices: Mapping[str, Any]) -> Any:
    """Look up a member of one of FBGEMM's or TorchRec's enums by its name."""
    name = str(getattr(value, "name", value))
    if name not in choices:
        raise InvalidValueError(f"{key} {name} is not supported; use one of {', '.join(choices)}")
    return choices[name]


def _pop_cache_changes(params: dict[str, Any]) -> dict[str, Any]:
    changes = {}
    if "cache_algorithm" in params:
        changes["policy"] = _choose("cache_algorithm", params.pop("cache_algorithm"), POLICIES)
    if sets := params.pop("cache_sets", 0):
        changes |= {"rows": sets * WAYS, "bytes": None}
    return changes


def _pop_optimizer(params: dict[str, Any]) -> tuple[optim.Optimizer, bool]:
    """The optimizer, and `may_decay`. As in FBGEMM, each reads only what its formula has."""
    choice = params.pop("optimizer", "EXACT_SGD")
    values = {key: params.pop(key) for key in HYPERPARAMETERS if key in params}
    if "learning_rate" in params:
        values["lr"] = params.pop("learning_rate")
    if "betas" in params:
        values["beta1"], values["beta2"] = params.pop("betas")
    max_gradient = params.pop("max_gradient", 1.0)
    if params.pop("gradient_clipping", False):
        values["max_gradient"] = max_gradient

    if isinstance(choice, optim.Optimizer):
        if unknown := values.keys() - _fields(choice):
            raise InvalidValueError(f"{type(choice).__name__} has no {', '.join(sorted(unknown))}")
        return dataclasses.replace(choice, **values), True

    kind = _choose("optimizer", choice, optim.BY_FBGEMM_NAME)
    mode = params.pop("weight_decay_mode", "NONE")
    may_decay = True
    if kind is optim.RowwiseAdagrad:
        if getattr(mode, "name", mode) == "COUNTER":
            if "counter_based_regularization" not in params:
                raise InvalidValueError(
                    "weight_decay_mode COUNTER needs counter_based_regularization"
                )
            kind = optim.CounterRowwiseAdagrad
            counter = params.pop("counter_based_regularization")
            values |= _counter_values(counter)
            mode = counter.counter_weight_decay_mode
        if decay := _choose("weight_decay_mode", mode, DECAY_MODES):
            values["weight_decay_mode"] = decay
        else:
            may_decay = False
            values.pop("weight_decay", None)
    return kind(**{k: v for k, v in values.items() if k in _fields(kind)}), may_decay


def _counter_values(counter: Any) -> dict[str, Any]:
    if counter.grad_sum_decay.name != "NO_DECAY":
        raise InvalidValueError(f"grad_sum_decay {counter.grad_sum_decay.name} is not supported")
    return {
        "counter_halflife": counter.counter_halflife,
        "adjustment_iter": counter.adjustment_iter,
        "adjustment_ub": counter.adjustment_ub,
        "learning_rate_mode": counter.learning_rate_mode.name.lower(),
        "tail_id_threshold": counter.tail_id_threshold.val,
        "tail_id_threshold_is_ratio": counter.tail_id_threshold.is_ratio,
        "max_counter_update_freq": counter.max_counter_update_freq,
    }


def _fields(optimizer: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(optimizer)}
