"""XLA's optimized program for an H100, on a machine without one.

Nothing runs, so it shows copies, memory and loops, but no times. The compiler is a plug-in that
``.ci/run`` installs, and that JAX can load without a card only through its private names.
"""

import functools
import math
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

INSTALLED = Path(__file__).parents[2] / "build/gpu-compiler"

# The card's data sheet, under the names of XLA's GpuDeviceInfoProto.
CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{x}": n for x, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{x}": 2**n - 1 for x, n in zip("xyz", (31, 16, 16), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.10.0"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


class Program(NamedTuple):
    text: str
    scratch: int

    @property
    def branches(self):
        """Its ``cond``s and its loops of unknown length. The host waits once in a ``cond``, and
        once more in a loop than that has turns."""
        loops = re.findall(r" while\(.*", self.text)
        unknown = [line for line in loops if "known_trip_count" not in line]
        return {"conds": self.text.count(" conditional("), "loops": len(unknown)}

    def copies_of(self, tree, at_least=4096):
        """The shapes of those of its copies that are of one of ``tree``'s larger arrays.

        A copy of a broadcast only fills a new array, such as a gradient with zeros.
        """
        shapes = {x.shape for x in jax.tree.leaves(tree) if math.prod(x.shape) >= at_least}
        found = re.findall(r"= \(?f32\[([\d,]+)\]\S*.* copy(?:-start)?\((?!%broadcast)", self.text)
        return [x for x in (tuple(map(int, text.split(","))) for text in found) if x in shapes]


def described(compiled):
    return Program(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes)


def compile_for_h100(jitted, *arguments):
    on_card = jax.sharding.SingleDeviceSharding(_card())

    def shape(x):
        return jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x), sharding=on_card)

    with jax.default_matmul_precision("default"):
        lowered = jitted.trace(*jax.tree.map(shape, arguments)).lower(lowering_platforms=("cuda",))
    tools = str(INSTALLED / "nvidia/cu13")
    options = {"xla_gpu_cuda_data_dir": tools, "xla_gpu_deterministic_ops": False}
    return described(lowered.compile(options))


@functools.cache
def _card():
    from jax._src.lib import xla_client

    library = INSTALLED / "jax_plugins/xla_cuda13/xla_cuda_plugin.so"
    assert library.exists(), "install the compiler as .ci/run does"
    name = "h100"  # not "cuda", which a machine with a card has loaded already
    plugin = xla_client.load_pjrt_plugin_dynamically(name, str(library))
    xla_client.initialize_pjrt_plugin(name)
    facts = " ".join(f"{key}: {value}" for key, value in CARD.items())
    target = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {facts} }}'
    topology = xla_client.make_c_api_device_topology(
        plugin, "", topology="1x1x1", target_config=target
    )
    return topology._make_compile_only_devices()[0]
