"""The settings under which all numerical work runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from polypath.machine.blas import one_blas_thread


@contextmanager
def numerics() -> Iterator[None]:
    """The conditions that the walkers are written for.

    NaN and infinity only ever weaken a bound, so they need no warning. Work is spread over the
    cores in larger pieces than BLAS would cut, so each piece gets one thread.
    """
    # Once glibc has freed one large block, it stops unmapping smaller ones after each use.
    with suppress(MemoryError):
        np.empty(30 << 20, np.uint8)
    with np.errstate(all="ignore"), one_blas_thread():
        yield
