import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_importing_the_library_loads_nothing_heavy_and_touches_no_device():
    code = "import sys, jax, optim_jax; jax.config.update('jax_num_cpu_devices', 2); "
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"flax", "orbax", "torch", "ray", "matplotlib"}.isdisjoint(loaded)


@pytest.mark.slow
def test_a_wheel_has_every_module_and_trains_beside_a_users_own_models(tmp_path):
    # The run folders in runs/ are named by their dates.
    ignored = shutil.ignore_patterns(".*", "20*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", source, "--outdir", tmp_path], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    modules = {*source.glob("optim_jax/**/*.py"), *source.glob("optim_jax/models/*.py")}
    assert packed == {path.relative_to(source).as_posix() for path in modules}

    (tmp_path / "work/models").mkdir(parents=True)
    (tmp_path / "work/models/__init__.py").write_text("raise RuntimeError('not this one')")
    code = (
        "import sys; sys.path.insert(1, '../site'); from optim_jax import cli, models; "
        "assert '/site/' in models.__file__; sys.exit(cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, *"train --epochs 1 --filters 50 --hidden 50".split()]
    out = subprocess.check_output(command, cwd=tmp_path / "work", text=True)
    assert "Some validation rows" in out
    assert len(list(tmp_path.glob("work/runs/*/summary.json"))) == 1
