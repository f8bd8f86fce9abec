import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.serving.quantize import BITS, dequantize, quantize, row_bytes
from tests.serving.oracle import decode

INTEGERS = ["int8", "int4", "int2"]


@given(
    precision=st.sampled_from(INTEGERS),
    dim=st.integers(1, 70),
    size=st.sampled_from([0, 1e-9, 1e-6, 1e-4, 1, 45]),
    shift=st.sampled_from([0, -3, 3]),
    seed=st.integers(0, 1000),
)
def test_every_value_is_within_half_a_step(precision, dim, size, shift, seed):
    uniform = torch.rand(9, dim, generator=torch.Generator().manual_seed(seed))
    rows = (uniform * 2 - 1 + shift) * size
    packed = quantize(rows, precision)
    assert packed.shape == (9, row_bytes(dim, precision))
    values = decode(packed, dim, precision)
    torch.testing.assert_close(
        dequantize(packed, dim, precision), values, rtol=1e-6, atol=size / 1e6
    )
    # fp16 can widen the range by a part in 1024 of its start, and the step by its own spacing.
    spread = rows.amax(1) - rows.amin(1) + rows.amin(1).abs() / 1024 + 2**-24
    step = spread / (2 ** BITS[precision] - 1) * 1.002 + 2**-24
    assert ((values - rows).abs().amax(1) <= step / 2 + size / 1e6).all()


@pytest.mark.parametrize("precision", BITS)
def test_a_rows_bytes_depend_on_that_row_alone(precision):
    rows = torch.randn(300, 37, generator=torch.Generator().manual_seed(0))
    alone = torch.cat([quantize(row[None], precision) for row in rows])
    assert torch.equal(alone, quantize(rows, precision))


@pytest.mark.parametrize("precision", INTEGERS)
def test_as_accurate_as_fbgemms_quantizer(precision):
    pytest.importorskip("fbgemm_gpu")
    rows, bits = torch.randn(500, 32, generator=torch.Generator().manual_seed(0)), BITS[precision]
    last = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, bits)
    theirs = decode(last.roll(4, 1), 32, precision)
    ours = decode(quantize(rows, precision), 32, precision)
    assert (ours - rows).norm() < 1.01 * (theirs - rows).norm() < rows.norm() * 2.5 / 2**bits
