"""What was released still works, is documented, and can be extended as the manual says."""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import numpy as np
import pytest
from scipy.sparse import csgraph

import optim_jax as oj

ROOT = Path(__file__).parents[1]
# The public names of each release, with their arguments or fields in order. Only ever add to it.
RELEASED = json.loads((ROOT / "tests/fixtures/interface.json").read_text())


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_keep_their_paths_and_arguments(module):
    owner = oj
    for part in module.split(".")[1:]:
        owner = getattr(owner, part)
    for name, arguments in RELEASED[module].items():
        assert name in owner.__all__
        if arguments is not None:
            value = getattr(owner, name)
            now = list(inspect.signature(value).parameters)
            if arguments[-1:] == ["options"]:  # new keywords go before **options
                now = [*now[: len(arguments) - 1], now[-1]]
            assert (now if hasattr(value, "_fields") else now[: len(arguments)]) == arguments


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("optim_jax", cache_dir=None)
    names = sorted(graph.modules)
    links = [[b in graph.find_modules_directly_imported_by(a) for b in names] for a in names]
    assert csgraph.connected_components(np.array(links), connection="strong")[0] == len(names)


def test_reading_files_loads_no_jax():
    code = "import sys, optim_jax.data.splits, optim_jax.data.vectors; print(*sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_function_lbfgs_is_not_hidden_by_its_package():
    importlib.import_module("optim_jax.lbfgs.state")
    assert inspect.isfunction(oj.lbfgs)


@pytest.mark.slow
def test_the_manuals_new_optimizer_needs_its_file_and_one_line(tmp_path, tiny):
    for name in ("optim_jax", "models", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    recipe = re.search(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.S)
    (tmp_path / "optim_jax/optimizers/signsgd.py").write_text(recipe[1])
    with (tmp_path / "optim_jax/_api.py").open("a") as file:
        file.write("from optim_jax.optimizers.signsgd import signsgd\n")

    def python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert "signsgd" in python("-c", "import optim_jax as oj; print(oj.__all__)")
    assert "signsgd" in python("-m", "optim_jax", "train", "--help")
    assert "Saved" in python("-m", "optim_jax", *tiny, "--optimizer", "signsgd", "--epochs", 1)
    out = python("-m", "pytest", "-q", "tests/optimizers/test_contract.py", "-k", "signsgd")
    assert int(re.search(r"(\d+) passed", out)[1]) > 10
