"""Keeps Python's garbage collector from stalling replies."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step of 256 replies holds a few thousand small objects for a moment. With the usual threshold
# of 700, they alone would start collections, which took a third of the step.
_THRESHOLDS = (10_000, 2, 2)


@contextmanager
def settled_heap() -> Iterator[None]:
    """Within the block, collections are rare, and pass over the millions of objects of loading."""
    before = gc.get_threshold()
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
        gc.unfreeze()  # Or, at exit, native modules report their objects as leaked.
