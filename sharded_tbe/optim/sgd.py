"""Gradient descent, plain and with layer-wise rates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import triton.language as tl

from sharded_tbe.optim.base import Optimizer, State, Tile


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent."""

    config_name = "sgd"
    fbgemm_name = "EXACT_SGD"

    @staticmethod
    def update(w: Tile, g: Tile, dim: Tile, lr: float) -> Any:
        return (w - lr * g,)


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
        w: Tile,
        g: Tile,
        dim: Tile,
        m: Tile,
        lr: float,
        eta: float,
        momentum: float,
        weight_decay: float,
    ) -> Any:
        norm = tl.sqrt(tl.sum(w * w, 1))
        size = tl.sqrt(tl.sum(g * g, 1)) + weight_decay * norm
        rate = lr * eta * norm / tl.where(size > 0, size, 1.0)
        m = momentum * m + rate[:, None] * (g + weight_decay * w)
        return w - m, m
