"""A Ray cluster on loopback, for the tests and the benchmarks.

Starting Ray asks outside addresses unless it is set up as here, and that leans on its internals. So
it is started only in a network namespace that has nothing but loopback.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOW = "unshare -rn sh -c 'ip link set lo up && exec \"$@\"' - COMMAND"
NOT_ISOLATED = f"Ray is started only in a network namespace with nothing but loopback: {HOW}"
VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

_HEAD = """
import sys, ray
context = ray.init(address="local", num_gpus=0, include_dashboard=False, log_to_driver=False,
                   _node_ip_address="127.0.0.1", object_store_memory=500_000_000)
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextlib.contextmanager
def cluster():
    """Yields the address. Enter it before importing Ray. It ends if this process does."""
    if not is_isolated():
        raise RuntimeError(NOT_ISOLATED)
    os.environ.update(VARIABLES, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", _HEAD]
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as head:
            yield next(line.split()[1] for line in head.stdout if line.startswith("address "))
