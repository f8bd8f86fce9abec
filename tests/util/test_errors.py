import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe import errors

BUILTINS = {
    errors.InvalidValueError: ValueError,
    errors.InvalidTypeError: TypeError,
    errors.InvalidStateError: RuntimeError,
    errors.BoundsError: IndexError,
    errors.CapacityError: MemoryError,
    errors.DependencyError: ImportError,
    errors.FileError: OSError,
    errors.MissingFileError: FileNotFoundError,
    errors.ExistingFileError: FileExistsError,
}


@pytest.mark.parametrize(("kind", "builtin"), BUILTINS.items())
def test_each_is_its_builtin_keeps_both_ends_and_can_be_sent(kind, builtin):
    error = kind(f"table 'user': {'x' * 10**6}; prune it")
    for each in error, pickle.loads(pickle.dumps(error)):
        assert isinstance(each, builtin) and isinstance(each, errors.UserError)
        assert str(each).startswith("table 'user': x") and str(each).endswith("x; prune it")
        assert len(str(each)) < 2000


@given(st.integers(0, 5000))
def test_a_message_is_shortened_only_if_long_and_only_once(length):
    short = errors.shortened("x" * length)
    assert len(short) < 2000 and errors.shortened(short) == short
    assert length > 1800 or short == "x" * length
