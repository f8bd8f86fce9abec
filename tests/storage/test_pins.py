"""The rule that makes prefetching safe beside a running model, checked where nothing can race.

On the CPU a row that moves at the wrong moment changes no result, so these read the cache's index.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_tbe import Cache
from sharded_tbe.kernels.buffers import PENDING
from sharded_tbe.sizing import MAX_IN_FLIGHT
from sharded_tbe.storage.inflight import MAX_AGE
from tests.support import batch_of, make_module

ROWS = 10


def cached(slots, policy="lfu"):
    return make_module(
        "cpu", "cached", rows=[ROWS], dims=[4], cache=Cache(rows=slots, policy=policy)
    )


def whereabouts(tbe):
    """The slot that a kernel would use for each row, or -1 for host memory."""
    index = tbe._runtime.storage.buffers.cache.entries
    return index.where((index >= 0) & (index < PENDING.value), -1)


def queued_ids(tbe):
    """The ids of the prefetched batches that wait for a sweep, and so run no kernel."""
    prefetched = tbe._runtime.batches.prefetched.values()
    return {id(batch.inputs[0]) for batch in prefetched if batch.delivery is None}


@pytest.mark.parametrize("policy", ["lfu", "lru"])
@settings(max_examples=25)
@given(slots=st.integers(1, 6), data=st.data())
def test_a_prefetch_moves_no_row_of_a_fetched_batch(policy, slots, data):
    tbe, flight = cached(slots, policy), []  # each batch, with its output once it has one
    for _ in range(MAX_IN_FLIGHT - 4):
        batch = batch_of([data.draw(st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=4))])
        before, queued = whereabouts(tbe), queued_ids(tbe)
        batch.prefetch(tbe)
        after = whereabouts(tbe)
        for earlier in (each for each, _ in flight if id(each.indices) not in queued):
            assert after[earlier.indices].equal(before[earlier.indices])
        resident = (after >= 0).nonzero()[:, 0]
        slot_keys = tbe._runtime.storage.buffers.cache.slot_keys
        assert slot_keys[after[resident]].tolist() == resident.tolist()
        flight.append((batch, None))
        for pick in data.draw(st.lists(st.integers(0, 3), max_size=4)):
            if flight:
                batch, output = flight.pop(pick % len(flight))
                if output is None:
                    flight.insert(0, (batch, batch.forward(tbe)))
                else:
                    output.sum().backward()


@pytest.mark.parametrize("used", [True, False], ids=["used", "expired"])
def test_a_row_in_use_in_host_memory_moves_with_the_model(used):
    tbe = cached(1)
    first, bypassing, late = batch_of([[0]]), batch_of([[1]]), batch_of([[1]])
    first.prefetch(tbe)
    output = bypassing.forward(tbe)
    first.train(tbe)
    late.prefetch(tbe)
    assert whereabouts(tbe)[1] == -1
    if used:
        late.train(tbe)
        # The bypassing batch now uses the slot, and so holds it.
        batch_of([[2]]).train(tbe)
    else:
        for _ in range(MAX_AGE + 1):
            batch_of([[]]).train(tbe)
    assert whereabouts(tbe)[1] == 0
    output.sum().backward()
