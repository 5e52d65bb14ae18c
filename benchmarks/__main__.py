"""Measure optim-jax beside its peers, on whatever device JAX finds."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.racing import machine, report
from benchmarks.racing.harness import race
from benchmarks.racing.suites import GROUPS, SUITES, Options

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(GROUPS | SUITES)}; by default the tables"
    )
    parser.add_argument("--data", type=Path, help="labelled texts; by default the built-in ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="replace the manual's figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys() - GROUPS.keys():
        parser.error(f"there is no suite {min(unknown)!r}")
    if arguments.write and set(arguments.suites) - GROUPS.keys():
        parser.error(f"--write replaces a whole table: name {' or '.join(GROUPS)}, or nothing")
    if importlib.util.find_spec("torch") is None:
        parser.error('the peers need PyTorch: pip install ".[torch]"')

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share the device
    # What the command sets for itself, every contender gets.
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))
    os.environ.pop("JAX_DEFAULT_MATMUL_PRECISION", None)  # PyTorch is set to match the default
    device = _ask("import jax; print(jax.devices()[0].device_kind)")
    if device != "cpu":
        if _ask("import torch; print(torch.cuda.is_available())") != "True":
            parser.error(f"JAX has a {device}, which this PyTorch cannot use: no fair comparison")
        os.environ["BENCHMARK_DEVICE"] = "cuda"
    options = Options(arguments.data, arguments.rounds, accelerator=device != "cpu")
    name = f"{os.cpu_count()} cores of {_processor()}" if device == "cpu" else device
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("jax", "optax", "torch"))
    limits = race({"products": machine.products, "memory": machine.memory}, 9)
    header = [
        f"Measured on {name}, with {versions}. At best the machine multiplied matrices at "
        f"{machine.FLOPS / min(limits['products'].seconds) / 1e9:,.0f} GFLOP/s and streamed memory "
        f"at {machine.BYTES / min(limits['memory'].seconds) / 1e9:,.0f} GB/s.",
        "",
        *report.HEADER,
    ]
    print(*header, sep="\n", flush=True)
    for group in arguments.suites or GROUPS:
        races, lines = [], list(header)
        for suite in GROUPS.get(group) or [SUITES[group]]:
            for result in suite(options):
                races.append(result)
                lines += report.rows(result)
                print(*report.rows(result), sep="\n", flush=True)
        if arguments.write:
            page, mark = DOCS / "benchmarks.md", f"<!-- {group} -->\n"
            before, _, after = page.read_text(encoding="utf-8").split(mark)
            page.write_text(mark.join([before, "\n".join(lines) + "\n", after]), encoding="utf-8")
            report.draw(races, name, DOCS / f"benchmarks-{group}.png")


def _ask(code: str) -> str:
    """Run ``code`` in another process, so that this one holds no device."""
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor()


if __name__ == "__main__":
    main()
