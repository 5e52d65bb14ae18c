"""The command's cache of compiled programs."""

import contextlib
import re
from pathlib import Path

_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


def cache_compilations() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX is told of another."""
    import jax
    import platformdirs

    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("optim-jax")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", 2**29)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def cache_steps(launched: float) -> None:
    """Keep traced steps there too. ``launched`` is the ``time.time()`` before the imports."""
    from optim_jax.runs import exports

    exports.enable(launched)


def mended(warning: str) -> str:
    """If ``warning`` is JAX's of a damaged entry, remove that and say so. Otherwise return it.

    A kill or a full disk can leave half an entry, and JAX never replaces one.
    """
    if (trouble := _TROUBLE.match(warning)) is None:
        return warning
    import jax

    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    with contextlib.suppress(OSError):
        entries = [path for path in folder.iterdir() if path.name.endswith("-cache")]
        if trouble[1] == "reading":  # the warning names the program, but not which version of it
            damaged = [path for path in entries if path.name.startswith(f"{trouble[2]}-")]
        else:  # an entry without its time of use stops all writing
            stamps = {path: path.with_name(path.name[:-5] + "atime") for path in entries}
            limited = jax.config.values["jax_compilation_cache_max_size"] > 0
            damaged = [path for path, stamp in stamps.items() if limited and not stamp.exists()]
        for path in damaged:
            path.unlink()
        if damaged:
            return f"removed a damaged entry from the compilation cache in {folder}"
    return f"{warning}. The cache is in {folder}, which is safe to delete"
