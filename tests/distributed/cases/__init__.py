"""Tests that run on every rank of a launch.

They compare only after their last collective, so that a failure leaves no rank waiting.
"""

from tests.distributed.cases import checkpoints, controls, pipelines, programs, shardings  # noqa: F401
from tests.distributed.cases.registry import CASES

__all__ = ["CASES"]
