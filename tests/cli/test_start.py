"""The command answers before it loads JAX, unless it has work to do."""

import subprocess
import sys

from optim_jax.registry import SPECS
from optim_jax.runs.names import rules


def test_help_and_refusals_need_no_jax():
    code = """
import contextlib, sys
from optim_jax.cli import main
for arguments in sys.argv[1:]:
    sys.argv[1:] = arguments.split()
    with contextlib.suppress(SystemExit):
        main()
    print("JAX:", "jax" in sys.modules, flush=True)
"""
    answers = {f"{name} --help": "usage" for name in ("train", "evaluate", "predict", "compare")}
    answers["train --epochs 0"] = "epochs must be"
    answers["train --optimizer adan"] = "'adan' is unknown"
    command = [sys.executable, "-c", code, *answers]
    *outputs, _ = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).split(
        "JAX: False\n"
    )
    for answer, output in zip(answers.values(), outputs, strict=True):
        assert answer in output


def test_the_names_that_are_read_from_the_source_are_the_registrys():
    assert rules() == [
        (name, spec.command_names or [name], spec.adaptive and "." not in name)
        for name, spec in SPECS.items()
    ]
