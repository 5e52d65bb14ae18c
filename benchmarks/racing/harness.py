"""Timing contenders in turn, each in a process of its own.

Separate processes keep one library's spinning threads and memory out of another's figures.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple


class Work(NamedTuple):
    """``run`` does the timed work and waits for it; ``check`` is a number that all must agree on.

    ``check`` is called first, on the initial weights.
    """

    run: Callable[[], object]
    check: Callable[[], float] | None = None


class Timing(NamedTuple):
    seconds: list[float]
    warm_up: float  # what the check and the first run took beyond a usual run: compilation, mostly
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(
    contenders: Mapping[str, Callable[[], Work]],
    rounds: int,
    tolerance: float = 1e-4,
    busy: bool = False,
) -> dict[str, Timing]:
    """Check that the contenders agree, warm each up, then time them in ``rounds`` turns.

    With ``busy``, another process keeps one core busy during the turns.
    """
    context = multiprocessing.get_context("spawn")
    pipes, processes, checks, first = {}, [], {}, {}
    try:
        for name, build in contenders.items():
            print(f"  {name}", file=sys.stderr, flush=True)
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(build, theirs)))
            processes[-1].start()
            theirs.close()
            checks[name], first[name] = pipes[name].recv()
        values = [value for value in checks.values() if value is not None]
        if not all(abs(value - values[0]) <= tolerance * abs(values[0]) for value in values):
            raise AssertionError(f"the contenders do not compute the same thing: {checks}")
        seconds: dict[str, list[float]] = {name: [] for name in pipes}
        peaks = {}
        if busy:
            processes.append(context.Process(target=_spin))
            processes[-1].start()
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(0.05)  # lets the last contender's threads go to sleep
                pipe.send(None)
                elapsed, peaks[name] = pipe.recv()
                seconds[name].append(elapsed)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return {
        name: Timing(times, max(first[name] - statistics.median(times), 0), peaks[name])
        for name, times in seconds.items()
    }


def _spin() -> None:
    while True:
        pass


def _serve(build: Callable[[], Work], pipe: Connection) -> None:
    work = build()
    began = time.perf_counter()
    value = None if work.check is None else float(work.check())
    work.run()
    pipe.send((value, time.perf_counter() - began))
    while True:
        pipe.recv()
        began = time.perf_counter()
        work.run()
        pipe.send((time.perf_counter() - began, _peak_bytes()))


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # getrusage would include the parent's peak
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))
