"""The logger that each module and each lookup has, and the steps at which they report."""

import itertools
import logging
import uuid
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch.distributed as dist


class InstanceLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger that starts each line with a uuid of its own, and the rank if there is one."""

    def __init__(self) -> None:
        self.uuid = str(uuid.uuid4())
        super().__init__(logging.getLogger("sharded_tbe"), {"uuid": self.uuid})

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        rank = f" rank {dist.get_rank()}" if dist.is_available() and dist.is_initialized() else ""
        return super().process(f"[{self.uuid}{rank}] {msg}", kwargs)


def report_steps(first: int) -> Iterator[int]:
    """For 100: 100, 200, ... 900, 1000, 2000, ... 9000, 10000, 20000, ..."""
    return (first * 10**power * n for power in itertools.count() for n in range(1, 10))
