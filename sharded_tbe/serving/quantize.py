"""Rows in the byte layout of FBGEMM's n-bit inference kernels.

An integer row is an fp16 scale, an fp16 bias, then its codes with the first in the lowest bits.
A row's bytes depend on that row alone, so a delta and a fresh export agree exactly.
"""

import math
from typing import Literal

import torch
from torch import Tensor

Precision = Literal["fp16", "int8", "int4", "int2"]

BITS = {"fp16": 16, "int8": 8, "int4": 4, "int2": 2}
# FBGEMM's CUDA kernels multiply a row's scale by 512 in fp16, so the scale must stay under 128.
MAX_VALUE = {"fp16": 65_504, "int8": 15_000, "int4": 900, "int2": 180}
HEADER_BYTES = 4  # An integer row starts with its scale and its bias.


def row_bytes(dim: int, precision: Precision) -> int:
    header = 0 if precision == "fp16" else HEADER_BYTES
    return header + math.ceil(dim * BITS[precision] / 8)


def _to_half(values: Tensor, direction: float) -> Tensor:
    """Round to fp16 upwards (`direction` 1) or downwards (-1)."""
    half = values.half()
    beyond = torch.nextafter(half, torch.full_like(half, direction * math.inf))
    return torch.where((values - half) * direction > 0, beyond, half)


def quantize(rows: Tensor, precision: Precision) -> Tensor:
    """Pack `[n, dim]` floats within `MAX_VALUE` of zero into `[n, row_bytes]` bytes."""
    if precision == "fp16":
        return rows.half().contiguous().view(torch.uint8)
    rows, bits = rows.float(), BITS[precision]
    # Rounding outwards keeps every value in range, even where the scale is an fp16 subnormal.
    bias = _to_half(rows.amin(1, keepdim=True), -1)
    scale = _to_half((rows.amax(1, keepdim=True) - bias) / (2**bits - 1), 1)
    codes = (rows - bias).div_(scale.where(scale > 0, 1)).round_().to(torch.uint8)
    per_byte = 8 // bits
    codes = torch.nn.functional.pad(codes, (0, -rows.shape[1] % per_byte))
    packed = codes[:, ::per_byte]
    for position in range(1, per_byte):
        packed = packed | (codes[:, position::per_byte] << (position * bits))
    header = torch.cat([scale, bias], 1).view(torch.uint8)
    return torch.cat([header, packed], 1)


def unpack(packed: Tensor, dim: int, precision: Precision) -> tuple[Tensor, Tensor]:
    """Each row's header as one int32, and its `dim` codes. For fp16, no header and its bits."""
    if precision == "fp16":
        no_header = packed.new_empty(len(packed), 0, dtype=torch.int32)
        return no_header, packed.flatten().view(torch.int16).view(-1, dim)
    bits = BITS[precision]
    header = packed[:, :HEADER_BYTES].flatten().clone().view(torch.int32)[:, None]
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    codes = (packed[:, HEADER_BYTES:, None] >> shifts) & (2**bits - 1)
    return header, codes.flatten(1)[:, :dim]


def dequantize(packed: Tensor, dim: int, precision: Precision) -> Tensor:
    """The `[n, dim]` fp32 values that a lookup reads from `packed`."""
    header, codes = unpack(packed, dim, precision)
    if precision == "fp16":
        return codes.view(torch.float16).float()
    scale, bias = header.view(torch.float16).float().split(1, dim=1)
    return codes * scale + bias
