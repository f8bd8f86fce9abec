import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.jobs.data.parallel.ahead import read_ahead


@given(st.lists(st.lists(st.integers(0, 9))), st.integers(1, 4), st.integers(1, 20))
def test_items_come_in_order_whatever_the_budget(lists, threads, budget):
    streams = ((item for item in items) for items in lists)
    found = read_ahead(streams, threads=threads, budget=budget, size=int)
    assert list(found) == list(itertools.chain(*lists))


def test_later_streams_run_within_the_budget_and_are_closed():
    made, closed, full = [], [], threading.Event()

    def first():
        assert full.wait(60)
        yield "first"

    def endless():
        try:
            for number in range(10_000):
                made.append(number)
                if len(made) == 5:
                    full.set()
                yield number
        finally:
            closed.append(True)

    threads = set(threading.enumerate())
    items = read_ahead([first(), endless()], threads=2, budget=5, size=lambda _: 1)
    assert next(items) == "first"
    items.close()
    assert len(made) == 5 and closed and set(threading.enumerate()) <= threads


def test_an_error_comes_after_the_items_before_it():
    def failing():
        yield 2
        raise KeyError("lost")

    items = read_ahead([(x for x in [1]), failing()], threads=2, budget=9, size=int)
    assert [next(items), next(items)] == [1, 2]
    with pytest.raises(KeyError, match="lost"):
        next(items)
