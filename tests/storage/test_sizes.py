"""Which batch sizes get CUDA graphs. `test_cuda.py` replays real ones."""

import random
from types import SimpleNamespace

import pytest

from sharded_tbe.storage.sizes import RecurringSizes


class Uncaptured(RecurringSizes):
    def __init__(self):
        super().__init__(SimpleNamespace(may_capture_now=lambda: True))
        self.captured = 0

    def make(self, room):
        self.captured += 1
        return room

    def share_replayed(self, counts):
        rooms = [(self.get(0, count, self.make), count) for count in counts]
        assert all(0.7 * room < count <= room for room, count in rooms if room)
        return sum(room is not None for room, _ in rooms) / len(rooms)


@pytest.mark.parametrize("spread, kept", [(0, 1), (0.01, 1), (0.02, 1), (0.1, 3)])
def test_counts_that_vary_share_few_sizes(spread, kept):
    sizes, rng = Uncaptured(), random.Random(0)
    assert sizes.share_replayed([int(rng.gauss(1, spread) * 500_000) for _ in range(2000)]) > 0.95
    assert len(sizes.graphed) <= kept
    assert sizes.captured < 12


def test_sizes_that_have_stopped_coming_make_room():
    sizes = Uncaptured()
    sizes.share_replayed([1024 << i for i in range(6)] * 5)
    sizes.share_replayed([500_000] * 300)
    assert sizes.share_replayed([500_000] * 10) == 1


def test_too_many_sizes_in_turn_are_not_captured_again_and_again():
    sizes = Uncaptured()
    sizes.share_replayed([1024 << i for i in range(9)] * 200)
    assert sizes.captured == 4
