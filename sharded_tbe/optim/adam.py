"""Adam and LAMB, which keep two moments of the gradient."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import triton.language as tl

from sharded_tbe.optim.base import Optimizer, State, Tile


def _adam_move(w: Tile, mean: Tile, square: Tile, eps: float, weight_decay: float) -> Tile:
    """The direction of a step, from the moments after their bias correction."""
    return mean / (tl.sqrt(square) + eps) + weight_decay * w


def _trust_ratio(w: Tile, move: Tile) -> Tile:
    """For each row, the norm of its weights over the norm of its move."""
    size = tl.sqrt(tl.sum(move * move, 1))
    return (tl.sqrt(tl.sum(w * w, 1)) / tl.where(size > 0, size, 1.0))[:, None]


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
        w: Tile,
        g: Tile,
        dim: Tile,
        m: Tile,
        v: Tile,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        unbias1: float,
        unbias2: float,
    ) -> Any:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        return w - lr * _adam_move(w, m * unbias1, v * unbias2, eps, weight_decay), m, v


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseAdam(_Moments):
    """Adam with one second moment for each row."""

    config_name = "partial_rowwise_adam"
    fbgemm_name = "PARTIAL_ROWWISE_ADAM"

    state: ClassVar[State] = {"exp_avg": "element", "exp_avg_sq": "row"}

    @staticmethod
    def update(
        w: Tile,
        g: Tile,
        dim: Tile,
        m: Tile,
        v: Tile,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        unbias1: float,
        unbias2: float,
    ) -> Any:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * tl.sum(g * g, 1)[:, None] / dim
        return w - lr * _adam_move(w, m * unbias1, v * unbias2, eps, weight_decay), m, v


@dataclass(frozen=True, kw_only=True)
class LAMB(_Moments):
    """Adam's step, scaled for each row to `lr` times the row's norm."""

    config_name = "lamb"
    fbgemm_name = "LAMB"

    @staticmethod
    def update(
        w: Tile,
        g: Tile,
        dim: Tile,
        m: Tile,
        v: Tile,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        unbias1: float,
        unbias2: float,
    ) -> Any:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        move = _adam_move(w, m * unbias1, v * unbias2, eps, weight_decay)
        return w - lr * _trust_ratio(w, move) * move, m, v


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseLAMB(_Moments):
    """LAMB with one second moment for each row."""

    config_name = "partial_rowwise_lamb"
    fbgemm_name = "PARTIAL_ROWWISE_LAMB"

    state: ClassVar[State] = {"exp_avg": "element", "exp_avg_sq": "row"}

    @staticmethod
    def update(
        w: Tile,
        g: Tile,
        dim: Tile,
        m: Tile,
        v: Tile,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        unbias1: float,
        unbias2: float,
    ) -> Any:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * tl.sum(g * g, 1)[:, None] / dim
        move = _adam_move(w, m * unbias1, v * unbias2, eps, weight_decay)
        return w - lr * _trust_ratio(w, move) * move, m, v
