"""The ``optim-jax`` command."""

import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import jax

from optim_jax.cli import process

_COMMANDS = {
    "train": "train a text classifier",
    "evaluate": "score a trained one on a labelled file",
    "predict": "label the lines of standard input",
    "compare": "rank optimizers and learning rates",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake gives a message and status 1."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command not in _COMMANDS:
        asked = command in ("-h", "--help")
        lines = [f"  {name:<10}{text}" for name, text in _COMMANDS.items()]
        usage = "\n".join(["usage: optim-jax COMMAND [--help]", "", *lines])
        print(usage, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2

    process.reuse_freed_memory()
    process.cache_compilations()
    process.hide_late_writes()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("optim_jax"), logging.StreamHandler()
    handler.setFormatter(_Notes())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            return importlib.import_module(f"optim_jax.cli.{command}").run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone, as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except FloatingPointError as error:
        log.error("%s. Try a lower --learning-rate, --clip-norm or --nonfinite skip", error)
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
    except (ValueError, ModuleNotFoundError) as error:
        log.error("%s", error)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, jax.errors.JaxRuntimeError) and "memory" not in str(error):
            raise
        log.error("out of memory: lower --batch-size, --max-tokens or the model's sizes")
    finally:
        log.removeHandler(handler)
        log.propagate = True
    return 1


class _Notes(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + record.getMessage()
