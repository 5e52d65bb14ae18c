"""The package keeps its layers and types, and can be extended as the manual says."""

import inspect
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import grimp
import numpy as np
import pytest
from scipy.sparse import csgraph

import optim_jax as oj

ROOT = Path(__file__).parents[1]


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("optim_jax", cache_dir=None)
    names = sorted(graph.modules)
    links = [[b in graph.find_modules_directly_imported_by(a) for b in names] for a in names]
    assert csgraph.connected_components(np.array(links), connection="strong")[0] == len(names)


def test_reading_files_loads_no_jax():
    code = "import sys, optim_jax.data.splits, optim_jax.data.vectors; print(*sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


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
    assert "Saved" in python("-m", "optim_jax", *tiny, "--optimizer", "signsgd", "--epochs", 1)
    out = python("-m", "pytest", "-q", "tests/optimizers/test_contract.py", "-k", "signsgd")
    assert int(re.search(r"(\d+) passed", out)[1]) > 10


def test_an_editor_knows_every_option_of_the_engine():
    _, _, *options = inspect.signature(oj.make_train_step).parameters.values()
    (typed,) = typing.get_args(oj.Engine.__init__.__annotations__["options"])
    assert typed.__annotations__ == {option.name: option.annotation for option in options}
