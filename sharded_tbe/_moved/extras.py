"""Moved to `sharded_tbe._util.extras`."""

from sharded_tbe._util.extras import require_torchrec

__all__ = ["require_torchrec"]
