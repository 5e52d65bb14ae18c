"""How the process treats memory, which decides much of a CPU's speed. This imports no JAX."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_OBJECTS_PER_COLLECTION = 200_000
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def tune_for_cpu() -> None:
    """Give your program the speed that the ``optim-jax`` command has. Call it before using JAX.

    XLA allocates a step's scratch memory anew on each call. Above 32 MB glibc maps fresh pages for
    it every time, and faulting them in can take a third of the step. This has glibc keep freed
    memory instead, and return it only when a step is compiled. It also has Python look for garbage
    less often, which otherwise takes a good part of importing JAX and of tracing a step. Both last
    for the rest of the process.
    """
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if _HAS_GLIBC:
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Return to the system what a compilation has freed, in pieces too small for a step to use."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
