"""A cache of training steps, stored with ``jax.export`` so that a later launch need not trace them.

JAX's own cache spares only the compilation, because its key is the traced program. The key here is
all that a trace depends on: the recipe, the arguments' types, JAX's settings and the code. Code is
known by its files, so only a process that has not changed it in memory may call :func:`enable`.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from optim_jax._files import replacing
from optim_jax._trees import PyTree
from optim_jax.training.state import TrainState

Step = Callable[[TrainState, PyTree], tuple[TrainState, dict[str, Any]]]

MAX_ENTRIES = 100
_DIGEST_BYTES = 32
_launched: float | None = None


def enable(launched: float) -> None:
    """Cache steps from now on. This process began to import its code at that ``time.time()``."""
    global _launched
    _launched = launched


def cached_step(step: Step, recipe: object) -> Step:
    """Return the jitted ``step`` of one worker, in a form that is cached between launches.

    The ``repr`` of ``recipe`` must tell all that went into the step. The state is donated.
    """
    if (folder := _folder()) is None or (code := _code_version()) is None:
        return step
    variables = sorted(x for x in os.environ.items() if x[0].startswith(("JAX_", "FLAX_", "XLA_")))
    context = repr((recipe, code, variables, sorted(jax.config.values.items())))

    def exported_step(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        # An export can hold only built-in containers, so the arguments go as a list.
        leaves, structure = jax.tree.flatten((state, batch))

        def flat(*leaves: jax.Array) -> tuple[list[jax.Array], dict[str, Any]]:
            new, metrics = step(*jax.tree.unflatten(structure, leaves))
            return jax.tree.leaves(new), metrics

        key = repr((context, structure, [jax.typeof(x) for x in leaves]))
        path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.export"
        if (data := _read(path)) is None:
            try:
                data = bytes(jax.export.export(jax.jit(flat))(*leaves).serialize())
            except (ValueError, NotImplementedError):  # if the step is at fault, it raises again
                return step(state, batch)
            _write(path, data)
        new, metrics = jax.export.deserialize(bytearray(data)).call(*leaves)
        return jax.tree.unflatten(jax.tree.structure(state), new), metrics

    return jax.jit(exported_step, donate_argnums=0)


def _folder() -> Path | None:
    """The cache's folder, or None unless JAX runs on a CPU and its own cache is a local folder."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    is_on = jax.config.values["jax_enable_compilation_cache"] and cache and "://" not in cache
    return Path(cache, "steps") if is_on and jax.default_backend() == "cpu" else None


def _code_version() -> list[Any] | None:
    """Identify the program, the loaded modules and those of ours that a trace may yet load.

    It is None if the cache is off, if a file has changed since the launch, or if the program was
    typed or piped in, and so is in no file.
    """
    interpreter = [x for x in sys.orig_argv if x not in sys.argv]  # includes a `python -c` program
    is_typed = sys.flags.interactive or sys.argv[0] in ("", "-")
    if _launched is None or is_typed:
        return None
    package = Path(__file__).parents[1]
    names = {str(x) for pattern in ("**/*.py", "models/*.py") for x in package.glob(pattern)}
    for module in list(sys.modules.values()):
        with contextlib.suppress(KeyError, TypeError):  # it has no file
            about = vars(module)
            names.add(str(getattr(about.get("__loader__"), "archive", about["__file__"])))
    files = []
    for name in sorted(names):
        with contextlib.suppress(OSError):
            status = os.stat(name)
            if status.st_ctime >= _launched:
                return None
            files.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return [interpreter, *files]


def _read(path: Path) -> bytes | None:
    """An entry is a checksum and the export. A damaged one counts as missing."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(data := entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return data
    return None


def _write(path: Path, data: bytes) -> None:
    """Add an entry and drop the oldest. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
        for old in sorted(path.parent.glob("*.export"), key=os.path.getmtime)[:-MAX_ENTRIES]:
            old.unlink()
