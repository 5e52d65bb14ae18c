"""The command answers before it loads JAX, unless it has work to do."""

import subprocess
import sys

import pytest

from optim_jax.registry import SPECS
from optim_jax.runs.names import rules


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        *((f"{name} --help", "usage") for name in ("train", "evaluate", "predict", "compare")),
        ("train --epochs 0", "epochs must be"),
        ("train --optimizer adan", "'adan' is unknown"),
    ],
)
def test_help_and_refusals_need_no_jax(arguments, answer):
    code = """
import atexit, sys
atexit.register(lambda: print("JAX:", "jax" in sys.modules))
from optim_jax.cli import main
main()
"""
    command = [sys.executable, "-c", code, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert answer in done.stdout + done.stderr
    assert done.stdout.endswith("JAX: False\n")


def test_the_names_that_are_read_from_the_source_are_the_registrys():
    assert rules() == [
        (name, spec.command_names or [name], spec.adaptive and "." not in name)
        for name, spec in SPECS.items()
    ]
