"""The driver's view of the workers: who is busy with what, and what each has done."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.errors import ClusterError, log
from optim_jax.parameter_server import shard
from optim_jax.parameter_server.cluster import Died, import_ray, result
from optim_jax.parameter_server.dealer import Dealer, Ticket
from optim_jax.parameter_server.worker import Report

_TALLIES = "batches syncs compute_seconds sync_seconds mean_staleness max_staleness".split()


@dataclasses.dataclass(eq=False)
class Member:
    """One worker. ``unsent`` has the batches whose steps the server has not heard of yet."""

    actor: Any
    figures: dict[str, Any]
    model_state: PyTree
    call: Any = None
    unsent: list[Ticket] = dataclasses.field(default_factory=list)
    push: PyTree = None  # in a synchronous run, while it waits for the others
    waits_since: float = 0.0

    def note_sync(self, seconds: float, staleness: int) -> None:
        figures = self.figures
        figures["syncs"] += 1
        figures["sync_seconds"] += seconds
        figures["mean_staleness"] += (staleness - figures["mean_staleness"]) / figures["syncs"]
        figures["max_staleness"] = max(figures["max_staleness"], staleness)
        self.unsent = []


def first_figures(number: int) -> dict[str, Any]:
    return {"worker": number, **dict.fromkeys(_TALLIES, 0)}


class Crew:
    """Keeps the workers busy. With ``in_turn`` only one works at a time, ``turn`` the next."""

    def __init__(
        self, members: list[Member], shards: Sequence[Any], dealer: Dealer, in_turn: bool, turn: int
    ) -> None:
        self.members, self.shards, self.dealer = members, shards, dealer
        self.in_turn, self.turn = in_turn, turn

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members if member.figures["alive"]]

    @property
    def calls(self) -> dict[Any, Member]:
        return {member.call: member for member in self.alive if member.call is not None}

    @property
    def at_rest(self) -> bool:
        """Whether every batch dealt so far is in the state of a living worker or of the server."""
        return not (self.calls or self._waiting or self.dealer.returned)

    @property
    def epochs_done(self) -> int:
        held = [member.unsent[-1] for member in self.calls.values() if member.unsent]
        epochs = [ticket.epoch for ticket in (*held, *self.dealer.returned)]
        return min([self.dealer.position.epoch, *epochs]) - 1

    @property
    def _waiting(self) -> list[Member]:
        return [member for member in self.alive if member.push is not None]

    def deal(self, fresh: bool) -> None:
        """Give the idle workers a batch each. Without ``fresh``, only enough to come to rest."""
        for member in self.members[self.turn :] + self.members[: self.turn]:
            if self.in_turn and self.calls:
                break
            if not member.figures["alive"] or member.call is not None or member.push is not None:
                continue
            if (ticket := self.dealer.take(fresh or bool(self._waiting))) is None:
                break
            member.unsent.append(ticket)
            member.call = member.actor.train.remote(ticket)
            self.turn = (member.figures["worker"] + 1) % len(self.members)
        self.dealer.prepare()
        if self._waiting and not self.calls:
            self._serve_together(self._waiting)

    def collect(self, member: Member) -> dict[str, Any] | None:
        """Take in a worker's finished call. Returns the batch's metrics, unless it has died."""
        call, member.call = member.call, None
        try:
            report: Report = result(call)
        except Died:
            self._bury(member)
            return None
        member.figures["batches"] += 1
        member.figures["compute_seconds"] += report.compute_seconds
        member.model_state, member.push = report.model_state, report.push
        member.waits_since = time.perf_counter()
        if report.staleness is not None:
            member.note_sync(report.sync_seconds, report.staleness)
        return report.metrics

    def model_state(self) -> PyTree:
        """The living workers' mean, as on a mesh."""
        return _mean([member.model_state for member in self.alive])

    def states(self) -> dict[int, PyTree]:
        """The state of each worker that answers."""
        calls, states = {member: member.actor.state.remote() for member in self.alive}, {}
        for member, call in calls.items():
            try:
                states[member.figures["worker"]] = result(call)
            except Died:
                self._bury(member)
        return states

    def _serve_together(self, members: list[Member]) -> None:
        mean = _mean([member.push for member in members])
        parts = zip(self.shards, shard.split(mean, len(self.shards)), strict=True)
        answers = shard.ask([s.serve_mean.remote(part, len(members)) for s, part in parts])
        answer = import_ray().put(shard.join(answers, mean))
        for member, call in [(member, member.actor.pull.remote(answer)) for member in members]:
            with contextlib.suppress(Died):  # its next call will tell
                result(call)
            member.push = None
            member.note_sync(time.perf_counter() - member.waits_since, 0)

    def _bury(self, member: Member) -> None:
        import_ray().kill(member.actor)  # it may only be out of reach, and must not push again
        member.figures["alive"] = False
        self.dealer.give_back(member.unsent)
        if not self.alive:
            raise ClusterError("every worker has died")
        log.warning(
            "worker %d died; the other %d take its batches",
            member.figures["worker"],
            len(self.alive),
        )


def _mean(trees: list[PyTree]) -> PyTree:
    def leaf(first: Any, *others: Any) -> Any:
        if not jnp.issubdtype(first.dtype, jnp.inexact):
            return first
        return np.asarray(sum(others, first) / len(trees), first.dtype)

    return jax.tree.map(leaf, *trees)
