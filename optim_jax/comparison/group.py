"""One optimizer's runs. The rate is an argument of the step, so they share one compilation."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._trees import PyTree
from optim_jax.training.build import make_train_step
from optim_jax.training.evaluator import Evaluator
from optim_jax.training.feed import ONE_PASS, Batches, Feed
from optim_jax.training.grouping import SMALL_BYTES, memory_traffic
from optim_jax.training.policy import Record, new_record, prefixed
from optim_jax.training.state import TrainState
from optim_jax.training.step import TrainStep
from optim_jax.training.totals import Totals, shares

Factory = Callable[[Any], optax.GradientTransformation]

_ACCELERATOR_BYTES = 2e9  # on an accelerator, all runs at once need only fit
MOST_STACKED = 64
_LOOK_EVERY = 32  # batches between looks at whether any run is still finite


class Group:
    """Takes runs through their epochs, one at a time or stacked under ``vmap``.

    ``step`` is that for one ``rate``, and serves for all that does not depend on it.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        factory: Factory,
        rate: float,
        options: Mapping[str, Any],
        evaluator: Evaluator,
    ) -> None:
        self._fn, self._factory, self._options, self._evaluator = fn, factory, options, evaluator
        self.step = self._step(jnp.asarray(rate, float))
        self._begin = jax.jit(self._first_state)
        self._one = jax.jit(self._advance, donate_argnums=0)
        self._many = jax.jit(jax.vmap(self._advance, (0, 0, None)), donate_argnums=0)
        self._flush_one = jax.jit(self._flush, donate_argnums=0)
        self._flush_many = jax.jit(jax.vmap(self._flush, (0, 0, None)), donate_argnums=0)
        self._compiled: dict[Any, Any] = {}

    def start(
        self, rate: float, params: optax.Params, model_state: PyTree, seed: int
    ) -> TrainState:
        return self._begin(jnp.asarray(rate, float), params, model_state, np.uint32(seed))

    def is_faster_stacked(self, state: TrainState, batch: PyTree, runs: int) -> bool:
        """Whether that many runs are faster under ``vmap``. No clock decides, so runs repeat."""
        traffic = memory_traffic(self._one.lower(state, jnp.zeros([], float), self.step.pad(batch)))
        on_cpu = jax.default_backend() == "cpu"
        return runs > 1 and traffic < (
            SMALL_BYTES if on_cpu else _ACCELERATOR_BYTES / min(runs, MOST_STACKED)
        )

    def train(
        self,
        states: Sequence[TrainState],
        rates: Sequence[float],
        batches: Batches,
        epochs: int,
        valid: Sequence[PyTree] | None,
    ) -> tuple[list[list[Record]], list[TrainState]]:
        """Each run's records and last state. A run that is not finite has no further record."""
        stacked = len(states) > 1
        state = jax.tree.map(lambda *x: jnp.stack(x), *states) if stacked else states[0]
        rate = jnp.asarray(rates if stacked else rates[0], float)

        def own(tree: PyTree, i: int) -> PyTree:
            return jax.tree.map(lambda x: x[i], tree) if stacked else tree

        histories: list[list[Record]] = [[] for _ in states]
        feed, seconds = Feed(batches), 0.0
        for epoch in range(1, epochs + 1):
            state, means, spent = self._epoch(state, rate, feed.epoch(epoch, 0)[0])
            if not means[0]:
                raise ValueError(f"epoch {epoch} has no batches{ONE_PASS}")
            seconds += spent / len(states)
            finite = np.ravel(state.fault.step) == 0
            for i in np.flatnonzero(finite).tolist():
                one = own(state, i)
                record = new_record(epoch, int(one.step), means[i], seconds, spent / len(states))
                histories[i].append(record | self.score("valid", one, valid))
            if not finite.any():
                break
            state = state.next_epoch()
        return histories, [own(state, i) for i in range(len(states))]

    def score(self, prefix: str, state: TrainState, batches: Sequence[PyTree] | None) -> Record:
        if batches is None:
            return {}
        params, model_state = self.step.eval_model(state)
        epoch, step, _ = self.step.position(state)
        scores = self._evaluator.evaluate(
            params, batches, model_state=model_state, epoch=epoch, step=step
        )
        return prefixed(prefix, scores)

    def _epoch(
        self, state: TrainState, rate: jax.Array, batches: Iterable[PyTree]
    ) -> tuple[TrainState, list[Record], float]:
        """The state after the batches, each run's metrics, and the time without compilation."""
        began = time.perf_counter()
        totals = [Totals() for _ in range(rate.size)]
        waiting: list[PyTree] = []

        def add_up() -> None:
            sums = jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *jax.device_get(waiting))
            for i, total in enumerate(totals):
                total.add_on_host(jax.tree.map(operator.itemgetter(i), sums) if rate.ndim else sums)
            waiting.clear()

        def call(step: Any, state: TrainState, batch: PyTree) -> Any:
            nonlocal began
            leaves, layout = jax.tree.flatten(batch)
            shapes = step, rate.shape, layout, *((np.shape(x), jnp.result_type(x)) for x in leaves)
            if shapes not in self._compiled:
                jax.block_until_ready(state)
                paused = time.perf_counter()
                self._compiled[shapes] = step.lower(state, rate, batch).compile()
                began += time.perf_counter() - paused
            return self._compiled[shapes](state, rate, batch)

        count = 0
        for count, batch in enumerate(map(self.step.pad, batches), 1):
            state, share = call(self._many if rate.ndim else self._one, state, batch)
            waiting.append(share)
            if count % _LOOK_EVERY == 1:
                add_up()
                if np.all(state.fault.step):
                    break
        if count % self.step.accumulate:  # the epoch's last update takes what is left
            state = call(self._flush_many if rate.ndim else self._flush_one, state, batch)
        if waiting:
            add_up()
        jax.block_until_ready(state)
        return state, [total.result() for total in totals], time.perf_counter() - began

    def _step(self, rate: jax.Array) -> TrainStep:
        return make_train_step(self._fn, self._factory(rate), **{**self._options, "donate": False})

    def _first_state(
        self, rate: jax.Array, params: optax.Params, model_state: PyTree, seed: jax.Array
    ) -> TrainState:
        return self._step(rate).init(params, model_state=model_state, seed=seed)

    def _advance(self, state: TrainState, rate: jax.Array, batch: PyTree) -> tuple[TrainState, Any]:
        state, metrics = self._step(rate).jitted(state, batch)
        return state, shares(metrics)

    def _flush(self, state: TrainState, rate: jax.Array, batch: PyTree) -> TrainState:
        return self._step(rate).flush(state, batch)[0]
