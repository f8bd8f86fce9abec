from typing import Literal

import numpy as np
import pytest

from sharded_tbe._util.checks import check_choice, check_count, check_fraction, check_names
from sharded_tbe.errors import InvalidValueError


def test_a_choice_lists_the_others():
    check_choice("pooling", "sum", Literal["sum", None])
    with pytest.raises(InvalidValueError, match="pooling must be one of 'sum', None, not 'max'"):
        check_choice("pooling", "max", Literal["sum", None])


@pytest.mark.parametrize("value", [1, 1000, np.int32(7)])
def test_a_count_becomes_an_int(value):
    count = check_count("rows", value, 1, 1000)
    assert type(count) is int and count == value


@pytest.mark.parametrize("value", [0, 1001, 2.0, True, "3", None])
def test_what_is_not_a_count_is_refused(value):
    with pytest.raises(InvalidValueError, match="rows must be a whole number from 1 to 1,000"):
        check_count("rows", value, 1, 1000)


@pytest.mark.parametrize("value", [0, -0.5, 1.01, float("nan")])
def test_what_is_not_a_fraction_is_refused(value):
    check_fraction("share", 1)
    with pytest.raises(InvalidValueError, match="share must be above 0 and at most 1"):
        check_fraction("share", value)


@pytest.mark.parametrize(("name", "hint"), [("usr", "did you mean 'user'"), (7, "are user, item")])
def test_an_unknown_name_gets_a_hint(name, hint):
    with pytest.raises(InvalidValueError, match=f"keep names table {name!r}, .*{hint}"):
        check_names("keep", ["item", name], ["user", "item"], "table")
