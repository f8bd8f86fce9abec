"""Without a process group. Those with several ranks are in tests/distributed/cases."""

import pytest

from sharded_tbe._util import ranks


def test_a_lone_process_is_the_first_and_only_rank():
    assert ranks.is_first(None)
    assert [ranks.on_any_rank(flag, None) for flag in (False, True)] == [False, True]
    assert ranks.from_every_rank("mine", None) == ["mine"]
    assert ranks.on_first_rank(lambda: 7) == 7


def test_the_rank_that_fails_raises_its_own_error():
    error = KeyError("user")
    with pytest.raises(KeyError) as caught, ranks.together(None):
        raise error
    assert caught.value is error
