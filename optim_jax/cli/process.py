"""Settings of the whole process, which a command may make and a library must not."""

import ctypes
import platform
import sys

import jax
import platformdirs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def cache_compilations() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX is told of another."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("optim-jax")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", 2**29)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def reuse_freed_memory() -> None:
    """Have glibc keep large blocks. Call it before JAX starts its threads.

    XLA allocates a step's scratch memory anew on each call. Above 32 MB glibc maps fresh pages for
    it every time, and faulting them in can take a third of the step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30):
            ctypes.CDLL(None).mallopt(option, value)


def hide_late_writes() -> None:
    """After a failed save, Orbax's other writes report to a closed loop, each with a traceback."""
    usual = sys.unraisablehook
    sys.unraisablehook = lambda x: None if str(x.exc_value) == "Event loop is closed" else usual(x)
