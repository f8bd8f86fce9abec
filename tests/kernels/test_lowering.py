"""A compiled variant is given addresses, and only ever arguments of its own types."""

import pytest
import torch
import triton.language as tl

from sharded_tbe.kernels.lowering import Bound, lowering_for

FLOATS, INTEGERS = torch.zeros(2), torch.zeros(2, dtype=torch.int32)
EXAMPLE = (FLOATS, 1, None, (INTEGERS, 0.5), (), Bound((FLOATS, tl.constexpr(4))))


def test_other_values_of_the_same_types_are_lowered():
    floats, integers, four = torch.nn.Parameter(torch.ones(9)), INTEGERS.clone(), tl.constexpr(4)
    raw = lowering_for(EXAMPLE)((floats, 7, None, (integers, 2.5), (), Bound((floats, four))))
    address = floats.data_ptr()
    assert raw == (address, 7, None, (integers.data_ptr(), 2.5), (), (address, four))


@pytest.mark.parametrize(
    ("position", "other"),
    [
        (0, INTEGERS),
        (0, None),
        (1, 1.0),
        (1, None),
        (2, FLOATS),
        (2, (FLOATS,)),
        (3, None),
        (3, (INTEGERS,)),
        (3, (INTEGERS, 1)),
        (4, (1,)),
        (5, None),
        (5, Bound((INTEGERS, tl.constexpr(4)))),
        (5, Bound((FLOATS, tl.constexpr(8)))),
        (5, Bound((None, tl.constexpr(4)))),
    ],
)
def test_an_argument_of_another_type_is_turned_down(position, other):
    assert lowering_for(EXAMPLE)((*EXAMPLE[:position], other, *EXAMPLE[position + 1 :])) is None
