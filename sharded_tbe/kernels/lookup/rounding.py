"""Stochastic rounding to 16 bits, seeded by table, step, row and column and by nothing else.

A value is divided by the spacing of the 16-bit type at its size, gets uniform noise in (0, 1), and
is rounded down. The result converts to 16 bits exactly.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import FP32_EXPONENT_BIAS, FP32_MANTISSA_BITS
from sharded_tbe.kernels.launch import Tile


class Precision(NamedTuple):
    """What rounding needs to know of a 16-bit type."""

    mantissa_bits: tl.constexpr
    # The lowest fp32 exponent field at which the type keeps all of those bits. For bf16 it is the
    # lowest at which the spacing is a normal fp32.
    lowest_exponent: tl.constexpr


PRECISIONS = {
    torch.float16: Precision(tl.constexpr(10), tl.constexpr(113)),
    torch.bfloat16: Precision(tl.constexpr(7), tl.constexpr(8)),
}

_EXPONENT_MASK, _HIGHEST_EXPONENT = tl.constexpr(255), tl.constexpr(254)
_NOISE_BITS = tl.constexpr(12)  # Taken from the top of a 32-bit hash.
_NOISE_UNIT = tl.constexpr(2.0**-_NOISE_BITS.value)
_UINT32_MASK = 0xFFFFFFFF
# The hash is two rounds of a shift, an exclusive or and a multiplication by one of these.
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = tl.constexpr(0x2C1B3C6D), tl.constexpr(0x297A2D39)


def _hash_torch(x: torch.Tensor) -> torch.Tensor:
    x = x & _UINT32_MASK
    x = (x ^ x >> 15) * _FIRST_MULTIPLIER.value & _UINT32_MASK
    x = (x ^ x >> 12) * _SECOND_MULTIPLIER.value & _UINT32_MASK
    return x ^ x >> 15


def round_torch(
    values: torch.Tensor, precision: Precision, seed: int, step: int, rows: torch.Tensor
) -> torch.Tensor:
    """Round a `[rows, dim]` tile of fp32 to values that the 16-bit type has."""
    row_hash = _hash_torch(_hash_torch(_hash_torch(torch.tensor(seed)) + step) ^ rows)
    hashed = _hash_torch(row_hash[:, None] + torch.arange(values.size(1)))
    noise = ((hashed >> (32 - _NOISE_BITS.value)) + 0.5) * _NOISE_UNIT.value
    exponent = values.view(torch.int32) >> FP32_MANTISSA_BITS.value & _EXPONENT_MASK.value
    exponent = exponent.clamp(precision.lowest_exponent.value, _HIGHEST_EXPONENT.value)
    exponent = exponent - precision.mantissa_bits.value
    spacing = (exponent << FP32_MANTISSA_BITS.value).view(torch.float32)
    return (values / spacing + noise).floor() * spacing


@triton.jit
def _hash(x: Tile) -> Tile:
    x = x.to(tl.uint32)
    x = (x ^ x >> 15) * _FIRST_MULTIPLIER
    x = (x ^ x >> 12) * _SECOND_MULTIPLIER
    return x ^ x >> 15


@triton.jit
def _power_of_two(exponent_field: Tile) -> Tile:
    return (exponent_field << FP32_MANTISSA_BITS).to(tl.float32, bitcast=True)


@triton.jit
def round_triton(
    values: Tile, precision: Precision, seed: Tile, step: Tile, rows: Tile, columns: Tile
) -> Tile:
    row_hash = _hash(_hash(_hash(seed) + tl.cast(step, tl.uint32)) ^ rows.to(tl.uint32))
    hashed = _hash(row_hash[:, None] + columns.to(tl.uint32))
    noise = (hashed >> (32 - _NOISE_BITS)).to(tl.float32)
    exponent = values.to(tl.int32, bitcast=True) >> FP32_MANTISSA_BITS & _EXPONENT_MASK
    exponent = tl.minimum(tl.maximum(exponent, precision.lowest_exponent), _HIGHEST_EXPONENT)
    exponent = exponent - precision.mantissa_bits
    spacing, inverse = _power_of_two(exponent), _power_of_two(-exponent + 2 * FP32_EXPONENT_BIAS)
    return tl.floor(values * inverse + (noise + 0.5) * _NOISE_UNIT) * spacing
