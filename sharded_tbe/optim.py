"""Optimizers that are fused into the backward pass. Their formulas are FBGEMM's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from typing import Any, ClassVar, Literal, TypeAlias

import torch
import triton.language as tl

from sharded_tbe._util.checks import check_choice

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "CounterRowwiseAdagrad",
    "Optimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
]

Tile: TypeAlias = tl.tensor
State: TypeAlias = Mapping[str, Literal["row", "element"]]
DecayMode = Literal["l2", "decoupled"]
LearningRateMode = Literal["equal", "tail_id_lr_increase", "tail_id_lr_decrease", "counter_sgd"]


@dataclass(frozen=True)
class Optimizer:
    """The base of every optimizer. `max_gradient` clips each element of the output's gradient.

    A subclass is a frozen dataclass that names its `state` and defines a static method

        update(w, g, dim, *state, *numbers) -> (w, *state)

    It gets a tile of rows `w` and their summed gradients `g`, both `[rows, width]` in fp32 with
    zeros in the columns past `dim`. "element" state has that shape and "row" state is
    `[rows, 1]`; all of it starts at zero. Each further parameter is filled, as a float, from
    the entry of its name in `numbers(step)` or else from the attribute of its name.

    The one function is compiled by Triton for the GPU and run on torch tensors on the CPU, so
    it keeps to arithmetic and `tl.sum`, `sqrt`, `exp`, `log`, `abs`, `floor`, `where`, `minimum`
    and `maximum`.
    """

    lr: float = 0.01
    _: KW_ONLY
    max_gradient: float | None = None

    config_name: ClassVar[str | None] = None  # in a job's YAML file, and in `bench`
    fbgemm_name: ClassVar[str | None] = None  # the member of FBGEMM's `EmbOptimType`
    state: ClassVar[State] = {}
    update: ClassVar[Callable[..., Any]]

    def __post_init__(self) -> None:
        self._require("lr", 0 <= self.lr < math.inf, "a finite number, at least 0")
        self._require("max_gradient", self.max_gradient is None or self.max_gradient > 0, "above 0")
        for name in {"eps", "weight_decay", "max_norm", "eta"} & {f.name for f in fields(self)}:
            self._require(name, getattr(self, name) >= 0, "at least 0")

    def numbers(self, step: int) -> dict[str, float]:
        """Arguments of `update` that are worked out on the host. The first step is 1."""
        return {"step": step}

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}: {name} must be {expected}, not {getattr(self, name)!r}"
            )

    def _arguments(self, step: int) -> tuple[float, ...]:
        numbers = self.numbers(step)
        names = _parameters(type(self).update)[3 + len(self.state) :]
        return tuple([float(numbers[n] if n in numbers else getattr(self, n)) for n in names])

    def _summary(
        self, step: int, state: Mapping[str, Any], last: torch.Tensor | None
    ) -> torch.Tensor | None:
        """A device scalar drawn from all per-row state: `update`'s last argument, `summary`."""
        return None


@cache
def _parameters(update: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(update).parameters if name != "summary")


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent."""

    config_name = "sgd"
    fbgemm_name = "EXACT_SGD"

    @staticmethod
    def update(w: Tile, g: Tile, dim: Tile, lr: float) -> Any:
        return (w - lr * g,)


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """Adagrad with a sum of squares for every element."""

    config_name = "adagrad"
    fbgemm_name = "EXACT_ADAGRAD"

    eps: float = 1e-8
    state: ClassVar[State] = {"sum": "element"}

    @staticmethod
    def update(w: Tile, g: Tile, dim: Tile, total: Tile, lr: float, eps: float) -> Any:
        total = total + g * g
        return w - lr * g / (tl.sqrt(total) + eps), total


@dataclass(frozen=True, kw_only=True)
class _Rowwise(Optimizer):
    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_decay_mode: DecayMode = "l2"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f"{type(self).__name__}: weight_decay_mode", self.weight_decay_mode, DecayMode)

    def numbers(self, step: int) -> dict[str, float]:
        l2 = self.weight_decay if self.weight_decay_mode == "l2" else 0.0
        return {"step": step, "l2": l2, "shrink": self.lr * (self.weight_decay - l2)}


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(_Rowwise):
    """Adagrad with one sum for each row. A `max_norm` above 0 caps the norm of updated rows."""

    config_name = "rowwise_adagrad"
    fbgemm_name = "EXACT_ROWWISE_ADAGRAD"

    max_norm: float = 0.0
    state: ClassVar[State] = {"sum": "row"}

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, total: Tile,
        lr: float, eps: float, l2: float, shrink: float, max_norm: float,
    ) -> Any:  # fmt: skip
        if l2 != 0:
            g = g + l2 * w
        total = total + tl.sum(g * g, 1)[:, None] / dim
        if shrink != 0:
            w = w - shrink * w
        w = w - lr / (tl.sqrt(total) + eps) * g
        if max_norm > 0:
            w = w * (max_norm / tl.maximum(tl.sqrt(tl.sum(w * w, 1))[:, None], max_norm))
        return w, total


@dataclass(frozen=True, kw_only=True)
class CounterRowwiseAdagrad(_Rowwise):
    """Rowwise Adagrad whose decay and rate follow a count of the steps that used each row.

    The fields are those of FBGEMM's `CounterBasedRegularizationDefinition`. The largest count
    is read every `max_counter_update_freq` steps, and after a load.
    """

    config_name = "counter_rowwise_adagrad"

    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: LearningRateMode = "equal"
    tail_id_threshold: float = 0.0
    tail_id_threshold_is_ratio: bool = False
    max_counter_update_freq: int = 1000
    state: ClassVar[State] = {"sum": "row", "prev_iter": "row", "row_counter": "row"}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("learning_rate_mode", self.learning_rate_mode, LearningRateMode)

    def numbers(self, step: int) -> dict[str, float]:
        adjusting = step > self.adjustment_iter
        halflife = self.counter_halflife
        mode = self.learning_rate_mode if adjusting else "equal"
        return super().numbers(step) | {
            "fade": math.log(2) / halflife if halflife > 0 else 0.0 if halflife else 1e30,
            "halflife": halflife * adjusting,
            "boost": (mode == "tail_id_lr_increase") - (mode == "tail_id_lr_decrease"),
            "counter_sgd": mode == "counter_sgd",
        }

    def _summary(
        self, step: int, state: Mapping[str, Any], last: torch.Tensor | None
    ) -> torch.Tensor | None:
        every = self.max_counter_update_freq
        if last is None or (every > 0 and step % every == 0):
            return state["row_counter"][0].max().add(1).view(1)
        return last

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, total: Tile, seen: Tile, count: Tile,
        lr: float, eps: float, l2: float, shrink: float, step: float, fade: float,
        halflife: float, boost: float, counter_sgd: float, adjustment_ub: float,
        tail_id_threshold: float, tail_id_threshold_is_ratio: float, summary: Tile,
    ) -> Any:  # fmt: skip
        count = 1 + tl.exp(-fade * tl.where(seen == 0, 1.0, step - seen)) * count
        decayed = g + l2 * w
        total = total + tl.sum(decayed * decayed, 1)[:, None] / dim
        rate = lr / (tl.sqrt(total) + eps)
        keep = 1 - halflife / count * (l2 * rate + shrink)
        factor = tl.exp(boost * adjustment_ub * tl.log(summary / (count + 1)))
        factor = tl.minimum(tl.maximum(factor, 0.1), 10.0)
        factor = tl.where(boost > 0, tl.maximum(factor, 1.0), tl.minimum(factor, 1.0))
        head = tl.where(counter_sgd > 0, lr / (tl.sqrt(adjustment_ub * count) + eps), rate * factor)
        share = tl.floor(tail_id_threshold * summary)
        threshold = tl.where(tail_id_threshold_is_ratio > 0, share, tail_id_threshold)
        return keep * w - tl.where(count > threshold, head, rate) * g, total, seen * 0 + step, count


@dataclass(frozen=True, kw_only=True)
class _Moments(Optimizer):
    """Bias correction goes by the module's step, and weight decay is decoupled."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    state: ClassVar[State] = {"exp_avg": "element", "exp_avg_sq": "element"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("eps", self.eps > 0, "above 0")
        for name in ("beta1", "beta2"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")

    def numbers(self, step: int) -> dict[str, float]:
        return {"unbias1": 1 / (1 - self.beta1**step), "unbias2": 1 / (1 - self.beta2**step)}


@dataclass(frozen=True, kw_only=True)
class Adam(_Moments):
    """Adam on the rows that a batch uses."""

    config_name = "adam"
    fbgemm_name = "ADAM"

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, m: Tile, v: Tile, lr: float, beta1: float, beta2: float,
        eps: float, weight_decay: float, unbias1: float, unbias2: float,
    ) -> Any:  # fmt: skip
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        return w - lr * (m * unbias1 / (tl.sqrt(v * unbias2) + eps) + weight_decay * w), m, v


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseAdam(_Moments):
    """Adam with one second moment for each row."""

    config_name = "partial_rowwise_adam"
    fbgemm_name = "PARTIAL_ROWWISE_ADAM"

    state: ClassVar[State] = {"exp_avg": "element", "exp_avg_sq": "row"}

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, m: Tile, v: Tile, lr: float, beta1: float, beta2: float,
        eps: float, weight_decay: float, unbias1: float, unbias2: float,
    ) -> Any:  # fmt: skip
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * tl.sum(g * g, 1)[:, None] / dim
        return w - lr * (m * unbias1 / (tl.sqrt(v * unbias2) + eps) + weight_decay * w), m, v


@dataclass(frozen=True, kw_only=True)
class LAMB(_Moments):
    """Adam's step, scaled for each row to `lr` times the row's norm."""

    config_name = "lamb"
    fbgemm_name = "LAMB"

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, m: Tile, v: Tile, lr: float, beta1: float, beta2: float,
        eps: float, weight_decay: float, unbias1: float, unbias2: float,
    ) -> Any:  # fmt: skip
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        move = m * unbias1 / (tl.sqrt(v * unbias2) + eps) + weight_decay * w
        size = tl.sqrt(tl.sum(move * move, 1))
        trust = tl.sqrt(tl.sum(w * w, 1)) / tl.where(size > 0, size, 1.0)
        return w - lr * trust[:, None] * move, m, v


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseLAMB(_Moments):
    """LAMB with one second moment for each row."""

    config_name = "partial_rowwise_lamb"
    fbgemm_name = "PARTIAL_ROWWISE_LAMB"

    state: ClassVar[State] = {"exp_avg": "element", "exp_avg_sq": "row"}

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, m: Tile, v: Tile, lr: float, beta1: float, beta2: float,
        eps: float, weight_decay: float, unbias1: float, unbias2: float,
    ) -> Any:  # fmt: skip
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * tl.sum(g * g, 1)[:, None] / dim
        move = m * unbias1 / (tl.sqrt(v * unbias2) + eps) + weight_decay * w
        size = tl.sqrt(tl.sum(move * move, 1))
        trust = tl.sqrt(tl.sum(w * w, 1)) / tl.where(size > 0, size, 1.0)
        return w - lr * trust[:, None] * move, m, v


@dataclass(frozen=True, kw_only=True)
class LARS(Optimizer):
    """Momentum SGD whose rate follows each row's ratio of weight norm to gradient norm."""

    config_name = "lars"
    fbgemm_name = "LARS_SGD"

    eta: float = 0.001
    momentum: float = 0.9
    weight_decay: float = 0.0
    state: ClassVar[State] = {"momentum": "element"}

    @staticmethod
    def update(
        w: Tile, g: Tile, dim: Tile, m: Tile,
        lr: float, eta: float, momentum: float, weight_decay: float,
    ) -> Any:  # fmt: skip
        norm = tl.sqrt(tl.sum(w * w, 1))
        size = tl.sqrt(tl.sum(g * g, 1)) + weight_decay * norm
        rate = lr * eta * norm / tl.where(size > 0, size, 1.0)
        m = momentum * m + rate[:, None] * (g + weight_decay * w)
        return w - m, m


_BUILT_IN = (
    SGD,
    Adagrad,
    RowwiseAdagrad,
    CounterRowwiseAdagrad,
    Adam,
    PartialRowwiseAdam,
    LAMB,
    PartialRowwiseLAMB,
    LARS,
)
BY_CONFIG_NAME: dict[str, type[Optimizer]] = {str(kind.config_name): kind for kind in _BUILT_IN}
BY_FBGEMM_NAME: dict[str, type[Optimizer]] = {
    **{kind.fbgemm_name: kind for kind in _BUILT_IN if kind.fbgemm_name},
    # FBGEMM runs these two as their exact forms.
    "SGD": SGD,
    "ROWWISE_ADAGRAD": RowwiseAdagrad,
}
