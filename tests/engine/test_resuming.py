"""A run that is broken off anywhere and resumed is the unbroken run."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optim_jax as oj
from tests.engine import sources
from tests.engine.sources import Recorder

OPTIONS = {
    "accumulate": 3,
    "noise": 0.1,
    "clip_norm": 0.5,
    "average": oj.EMA(0.8),
    "loss_scale": oj.LossScale(growth_interval=2),
    "workers": 2,
}
EVENTS = st.sampled_from(["update", "update", "sample", "start_epoch", "end_epoch"])
STOPS = st.lists(st.tuples(EVENTS, st.integers(1, 6)), min_size=1, max_size=3)


@st.composite
def plans(draw):
    """The arguments of ``train``, and whether hooks draw random numbers."""
    plan = draw(st.sampled_from([{"epochs": 3}, {"steps": 5}, {"steps": 9, "epochs": 3}]))
    plan = plan | {
        "batches_per_epoch": draw(st.sampled_from([None, None, 3, 5])),
        "log_every": draw(st.sampled_from([None, 2])),
        "prefetch": draw(st.sampled_from([None, 0, 2])),
    }
    if draw(st.booleans()):
        plan |= {"valid": sources.Reshuffled, "valid_every": draw(st.sampled_from([None, 2]))}
    return plan | {"draws": plan["prefetch"] == 0 and draw(st.booleans())}


class WorkersRecorder(Recorder):
    def sample(self, run):
        super().sample(run)
        run.batch = np.concatenate([run.batch, run.batch[::-1]])


@functools.cache
def recorder(names, folder=None):
    """Each set of options is compiled once."""
    kind = WorkersRecorder if "workers" in names else Recorder
    return kind(folder, **{name: OPTIONS[name] for name in names})


def outcome(recorder, seen):
    run = recorder.run
    history = [{k: x for k, x in record.items() if "second" not in k} for record in run.history]
    return seen, [np.asarray(x).tolist() for x in jax.tree.leaves(run.state)], history


def check(recorder, make, plan, stops):
    if plan["draws"]:  # docs/batches.md says what a resume does with these two
        stops = [stop for stop in stops if stop[0] != "sample" or not plan["batches_per_epoch"]]
        plan = plan | {"draws": make is not sources.InPlace}
    seen, state, history = outcome(recorder, recorder.train(make, **plan)[0])
    resumed = outcome(recorder, recorder.in_pieces(make, stops, **plan))
    assert resumed[:2] == (seen, state)
    assert resumed[2] == [pytest.approx(record, rel=1e-5) for record in history]


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(sources.PLAIN)),
    st.sampled_from([(), ("accumulate", "noise", "clip_norm", "average", "loss_scale")]),
    plans(),
    STOPS,
)
def test_a_resumed_run_is_the_unbroken_one(source, options, plan, stops):
    check(recorder(options), sources.PLAIN[source], plan, stops)


@pytest.mark.frameworks
@settings(max_examples=6)
@given(st.frozensets(st.sampled_from(sorted(OPTIONS))), st.data())
def test_so_is_one_with_any_loader_and_options_from_a_checkpoint(tmp_path_factory, options, data):
    import torch  # noqa: F401  # to be seeded

    everything = sources.PLAIN | sources.TORCH | sources.FRAMEWORKS
    own = recorder(options, tmp_path_factory.mktemp("run"))
    draw = data.draw
    for _ in range(4):
        check(
            own, everything[draw(st.sampled_from(sorted(everything)))], draw(plans()), draw(STOPS)
        )
