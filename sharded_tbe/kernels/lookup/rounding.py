"""Stochastic rounding to 16 bits, seeded by table, step, row and column and by nothing else."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.launch import Tile

# For each type: the mantissa bits that it keeps, and the lowest fp32 exponent field at which it
# keeps them all (for bf16, the lowest at which a unit in the last place is a normal fp32).
FORMATS = {torch.float16: (10, 113), torch.bfloat16: (7, 8)}
_M1, _M2 = tl.constexpr(0x2C1B3C6D), tl.constexpr(0x297A2D39)


def _mix_torch(x: torch.Tensor) -> torch.Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 15) * _M1.value & 0xFFFFFFFF
    x = (x ^ x >> 12) * _M2.value & 0xFFFFFFFF
    return x ^ x >> 15


def round_torch(
    values: torch.Tensor, dtype: torch.dtype, seed: int, step: int, rows: torch.Tensor
) -> torch.Tensor:
    bits, lowest = FORMATS[dtype]
    salt = _mix_torch(_mix_torch(_mix_torch(torch.tensor(seed)) + step) ^ rows)
    noise = _mix_torch(salt[:, None] + torch.arange(values.shape[1])) >> 20
    exponent = (values.view(torch.int32) >> 23 & 255).clamp(lowest, 254) - bits
    unit = (exponent << 23).view(torch.float32)
    return (values / unit + (noise + 0.5) / 4096).floor() * unit


@triton.jit
def _mix(x: Tile) -> Tile:
    x = x.to(tl.uint32)
    x = (x ^ x >> 15) * _M1
    x = (x ^ x >> 12) * _M2
    return x ^ x >> 15


@triton.jit
def round_triton(
    values: Tile, seed: Tile, step: Tile, rows: Tile, columns: Tile,
    BITS: tl.constexpr, LOWEST: tl.constexpr,
) -> Tile:  # fmt: skip
    salt = _mix(_mix(_mix(seed) + step.to(tl.uint32)) ^ rows.to(tl.uint32))
    noise = (_mix(salt[:, None] + columns.to(tl.uint32)) >> 20).to(tl.float32)
    exponent = values.to(tl.int32, bitcast=True) >> 23 & 255
    exponent = tl.minimum(tl.maximum(exponent, LOWEST), 254) - BITS
    unit = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)
    return tl.floor(values * inverse + (noise + 0.5) * (1 / 4096)) * unit
