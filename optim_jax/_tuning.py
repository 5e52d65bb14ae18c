"""The settings of the whole process that make training on a CPU faster. This imports no JAX."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_for_cpu() -> None:
    """Give your program the speed that the ``optim-jax`` command has. Call it before using JAX.

    XLA allocates a step's scratch memory anew on each call. Above 32 MB glibc maps fresh pages for
    it every time, and faulting them in can take a third of the step. This has glibc keep up to 1 GB
    of freed memory instead, for the rest of the process. Without glibc it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30):
            ctypes.CDLL(None).mallopt(option, value)
