"""Sets Python's garbage collector for a process that answers requests."""

import contextlib
import gc
from collections.abc import Iterator

# More than the containers of a few hundred waiting requests. Those hold no cycles, and walking
# through their lists of values takes a fifth of a busy server's time.
_YOUNG_OBJECTS = 50_000


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """Enter it after the imports: no collection, which holds up every request, will walk those."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()  # Triton's extension complains at exit of objects that were never collected.
        gc.set_threshold(*thresholds)
