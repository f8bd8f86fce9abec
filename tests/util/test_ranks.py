"""One process. The tests with several ranks are in tests/distributed/cases."""

import subprocess
import sys

import pytest

from sharded_tbe._util import ranks

# The main thread keeps the GIL to the end, while gloo's threads still have tensors to free.
EXITS_DURING_COLLECTIVES = """
import sys, torch, torch.distributed as dist
from sharded_tbe._util.ranks import start_process_group

start_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
kept_as_a_model_keeps_it = dist.group.WORLD
sys.setswitchinterval(5)
for _ in range(3):
    dist.all_reduce(torch.ones(100_000), async_op=True)
dist.destroy_process_group()
sys.exit(7)
"""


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


@pytest.mark.slow
def test_a_process_keeps_its_exit_code_while_gloo_is_busy():
    command = [sys.executable, "-c", EXITS_DURING_COLLECTIVES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 7, done.stderr
