"""The Adagrad family."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import triton.language as tl

from sharded_tbe._util.checks import check_choice
from sharded_tbe.optim.base import Optimizer, State, Tile

DecayMode = Literal["l2", "decoupled"]
LearningRateMode = Literal["equal", "tail_id_lr_increase", "tail_id_lr_decrease", "counter_sgd"]

# With a half-life of 0 a row's count forgets everything at once. This rate of fading does that.
_INSTANT_FADE = 1e30
# The limits of the factor by which a row's count changes its rate.
_LEAST_FACTOR, _MOST_FACTOR = tl.constexpr(0.1), tl.constexpr(10.0)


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
    """Weight decay is added to the gradient ("l2"), or shrinks the weights ("decoupled")."""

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
        w: Tile,
        g: Tile,
        dim: Tile,
        total: Tile,
        lr: float,
        eps: float,
        l2: float,
        shrink: float,
        max_norm: float,
    ) -> Any:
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
    is read every `max_counter_update_freq` steps.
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
        halflife, mode = self.counter_halflife, self.learning_rate_mode
        boost = (mode == "tail_id_lr_increase") - (mode == "tail_id_lr_decrease")
        fade = 0.0  # With a negative half-life, counts never fade.
        if halflife >= 0:
            fade = math.log(2) / halflife if halflife else _INSTANT_FADE
        return super().numbers(step) | {
            "fade": fade,
            "halflife": halflife * adjusting,
            "boost": boost * adjusting,
            "counter_sgd": (mode == "counter_sgd") * adjusting,
        }

    @property
    def _needs_summary(self) -> bool:
        return self.learning_rate_mode != "equal"

    def _summary(
        self, step: int, state: Mapping[str, torch.Tensor], last: torch.Tensor | None
    ) -> torch.Tensor | None:
        every = self.max_counter_update_freq
        if last is None or (every > 0 and step % every == 0):
            return state["row_counter"].max().add(1).view(1)
        return last

    @staticmethod
    def update(
        w: Tile,
        g: Tile,
        dim: Tile,
        total: Tile,
        seen: Tile,
        count: Tile,
        lr: float,
        eps: float,
        l2: float,
        shrink: float,
        step: float,
        fade: float,
        halflife: float,
        boost: float,
        counter_sgd: float,
        adjustment_ub: float,
        tail_id_threshold: float,
        tail_id_threshold_is_ratio: float,
        summary: Tile,
    ) -> Any:
        count = 1 + tl.exp(-fade * tl.where(seen == 0, 1.0, step - seen)) * count
        decayed = g + l2 * w
        total = total + tl.sum(decayed * decayed, 1)[:, None] / dim
        rate = lr / (tl.sqrt(total) + eps)
        keep = 1 - halflife / count * (l2 * rate + shrink)
        factor = tl.exp(boost * adjustment_ub * tl.log(summary / (count + 1)))
        factor = tl.minimum(tl.maximum(factor, _LEAST_FACTOR), _MOST_FACTOR)
        factor = tl.where(boost > 0, tl.maximum(factor, 1.0), tl.minimum(factor, 1.0))
        head = tl.where(counter_sgd > 0, lr / (tl.sqrt(adjustment_ub * count) + eps), rate * factor)
        share = tl.floor(tail_id_threshold * summary)
        threshold = tl.where(tail_id_threshold_is_ratio > 0, share, tail_id_threshold)
        w = keep * w - tl.where(count > threshold, head, rate) * g
        return w, total, tl.zeros_like(seen) + step, count
