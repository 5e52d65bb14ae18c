"""The ``optim-jax`` command."""

import importlib
import io
import logging
import signal
import sys
import warnings
from collections.abc import Sequence

from optim_jax._signals import raising_interrupted
from optim_jax._tuning import tune_for_cpu
from optim_jax.cli import process
from optim_jax.errors import log

_BROKEN_PIPE = 141
_COMMANDS = {
    "train": "train a text classifier",
    "evaluate": "score a trained one on a labelled file",
    "predict": "label the lines of standard input",
    "update": "teach it new labels or more rows, in seconds",
    "export": "write it for ONNX Runtime, to be served without JAX",
    "compare": "rank optimizers and learning rates",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    A mistake in the options gives a message and status 2, and any other foreseen failure status 1.
    Without ``argv`` it is the program: it reads ``sys.argv``, and a signal ends the process.
    """
    if argv is None:
        process.exit_on_signals()
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command not in _COMMANDS:
        asked = command in ("-h", "--help")
        lines = [f"  {name:<10}{text}" for name, text in _COMMANDS.items()]
        usage = "\n".join(["usage: optim-jax COMMAND [--help]", "", *lines])
        print(usage, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2

    tune_for_cpu()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Notes())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        status = _run(command, arguments)
    except KeyboardInterrupt as stop:
        status = 128 + getattr(stop, "number", signal.SIGINT)
    finally:
        log.removeHandler(handler)
        log.propagate = True
        flushed = process.flush_output()
    return status or (0 if flushed else _BROKEN_PIPE)


def _run(command: str, arguments: list[str]) -> int:
    from optim_jax.cli import output, process

    try:
        with warnings.catch_warnings(), raising_interrupted():
            warnings.showwarning = lambda text, *_, **__: log.warning("%s", text)
            module = importlib.import_module(f"optim_jax.cli.{command}")
            options = module.read_options(arguments)  # help and refusals come before JAX loads
            process.cache_compilations()
            return module.run(options)
    except BrokenPipeError:  # the reader has gone, as in `| head`
        return _BROKEN_PIPE
    except Exception as error:
        status = output.report(error)
        if status is None:
            raise
        return status


class _Notes(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + record.getMessage()
