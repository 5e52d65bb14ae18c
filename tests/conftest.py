import importlib.util
import os
import signal

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from optim_jax import tune_for_cpu
from tests.commands import cli, data, refused, tiny, trained  # noqa: F401
from tests.encoders import bert  # noqa: F401
from tests.parameter_server import local_ray

# Most of the tests' time is compilation. This skips LLVM's optimizer, and keeps all of XLA's own.
# A GPU gives the same bits twice only with the last flag.
FLAGS = [
    "backend_optimization_level=0",
    "cpu_parallel_codegen_split_count=1",
    "gpu_deterministic_ops",
]
if jax.__version_info__ < (0, 11):  # the older emitters, which later versions lack, halve the time
    FLAGS.append("cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in FLAGS))
# The tests run on the device that JAX finds. Several processes share it, and the tolerances are
# those of float32, not of TF32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
jax.config.update("jax_default_matmul_precision", os.environ["JAX_DEFAULT_MATMUL_PRECISION"])
jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's deep stacks slow the lowering
jax.config.update("jax_num_cpu_devices", 4)  # for meshes, which the tests lay over CPUs

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
tune_for_cpu()  # Python would otherwise search all that JAX has cached for garbage, again and again

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """Many tests compile the same programs, also in the processes that they start.

    Each of pytest's workers has a folder of its own, because JAX does not write entries atomically.
    """
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or tmp_path_factory.mktemp("compiled")
    options = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
    }
    for name, value in options.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    reset_cache()


@pytest.fixture(scope="session")
def address():
    """Of a Ray cluster on loopback."""
    if not local_ray.is_isolated():
        pytest.skip(local_ray.NOT_ISOLATED)
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the extra ray")
    with local_ray.cluster() as address:
        yield address


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
