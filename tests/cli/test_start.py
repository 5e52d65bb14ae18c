"""The command answers before it loads JAX, unless it has work to do."""

import re
import subprocess
import sys

from optim_jax.text.runs.settings import Settings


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
    answers["compare --hidden 0"] = "hidden must be"
    command = [sys.executable, "-c", code, *answers]
    *outputs, _ = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).split(
        "JAX: False\n"
    )
    for answer, output in zip(answers.values(), outputs, strict=True):
        assert answer in output


def test_the_help_begins_with_the_dozen_usual_options_and_has_all(cli):
    options = re.findall(r"(?m)^\W{1,3}--(\w[\w-]*)", cli("train", "--help")[1])
    usual = "train valid test out resume preset epochs batch-size optimizer learning-rate"
    assert options[:12] == [*usual.split(), "multi-label", "encoder"]
    assert {x.replace("-", "_") for x in options} >= set(Settings().flat())


def test_an_unknown_optimizer_lists_all_the_others(cli):
    status, _, err = cli("train", "--optimizer", "adan")
    assert (status, "'adan' is unknown" in err, "pytorch.nadam" in err) == (2, True, True)
