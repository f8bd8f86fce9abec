import itertools

from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe.jobs.data.order import deal


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 6), st.data())
def test_every_row_is_dealt_once_and_the_lanes_are_level(sections, lanes, data):
    start = data.draw(st.integers(0, sum(sections)))
    rows = range(start, data.draw(st.integers(start, sum(sections))))
    dealt = [list(itertools.chain(*lane)) for lane in deal(sections, rows, lanes)]
    assert sorted(itertools.chain(*dealt)) == list(rows)
    assert list(map(len, dealt)) == [len(rows[lane::lanes]) for lane in range(lanes)]


def test_sections_stay_whole_until_a_lane_is_full():
    assert deal([10] * 5, range(50), 2) == [
        [range(0, 10), range(20, 30), range(40, 45)],
        [range(10, 20), range(30, 40), range(45, 50)],
    ]
