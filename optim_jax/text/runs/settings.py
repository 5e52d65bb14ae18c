"""Every setting of a training run. The docstrings of the fields are the command's help."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax.data.examples import MAX_VOCABULARY, class_weights
from optim_jax.data.tables import FileOptions
from optim_jax.errors import OptionError
from optim_jax.text.architecture import Model

Preset = Literal["default", "best", "original"]


def _localize(group: Any) -> None:
    for name, value in vars(group).items():
        if isinstance(value, Path):
            object.__setattr__(group, name, local_path(value))


def _as_field(spec: dataclasses.Field[Any], value: Any) -> Any:
    """A value from JSON or from Python, as the command's parser would give or refuse it."""
    if get_origin(spec.type) is tuple:
        return (value,) if isinstance(value, str) else tuple(value or ())
    kinds = (spec.type, *get_args(spec.type))
    choices = [x for kind in kinds if get_origin(kind) is Literal for x in get_args(kind)]
    if choices and value not in choices and value != spec.default:
        raise OptionError(f"{spec.name} must be one of {', '.join(choices)}, got {value!r}")
    return Path(value) if value is not None and spec.type == Path | None else value


@dataclass(frozen=True)
class Data:
    """Labelled texts: CSV, TSV, fastText or JSON Lines."""

    train: Path | None = None
    """Training data. Without it: docstrings of Python's standard library."""
    valid: Path | None = None
    """Validation data. Without it, a share of the training rows is held out."""
    test: Path | None = None
    """Test data, scored once at the end."""
    valid_fraction: float = 0.1
    """The share to hold out; 0 trains on every row."""
    max_tokens: int = 1000
    """Texts are cut after this many tokens. With a frozen --encoder the default is 10,000."""
    max_vocabulary: int = 100_000
    """Keep this many words, the most frequent."""
    vectors: Path | None = None
    """Initial word vectors (GloVe or word2vec text). They set --embedding."""
    weight_column: str | None = None
    """The training file's column that says how much each row counts: a name, or a number."""

    def __post_init__(self) -> None:
        _localize(self)
        _checks.below_one(valid_fraction=self.valid_fraction)
        _checks.counting(max_tokens=self.max_tokens, max_vocabulary=self.max_vocabulary)
        if self.weight_column is not None and self.train is None:
            raise OptionError("--weight-column needs --train, the file that has the column")
        if self.max_vocabulary > MAX_VOCABULARY:
            raise OptionError(f"max_vocabulary must be at most {MAX_VOCABULARY:,}")


@dataclass(frozen=True)
class Optimizer:
    """The optimizer. What is not given takes its default."""

    optimizer: str = "adam"
    """adam, sgd, adagrad, rmsprop, lbfgs, pytorch.AdamW or another. A wrong name lists all."""
    learning_rate: float | None = None
    """The highest rate of the schedule."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """cosine warms up and then falls to zero."""
    warmup: float = 0.05
    """Share of the steps in which the cosine schedule warms up."""
    lr_decay: float | None = None
    """Divides the rate by 1 + step * lr_decay (sgd, adagrad)."""
    momentum: float | None = None
    """For sgd and rmsprop."""
    b1: float | None = None
    """Decay of the mean (adam, adamax)."""
    b2: float | None = None
    """Decay of the scale (adam, adamax)."""
    decay: float | None = None
    """Decay of rmsprop's averages."""
    rho: float | None = None
    """Decay of adadelta's averages."""
    eps: float | None = None
    """Keeps denominators above zero."""
    weight_decay: float | None = None
    """For optim.sgd, adamw, muon and their kin, and pytorch.*; see also --l2."""
    set: tuple[str, ...] = field(default=(), metadata={"metavar": "NAME=VALUE..."})
    """Any other argument of the optimizer, as NAME=VALUE: nesterov=true betas=0.9,0.99"""


@dataclass(frozen=True)
class Training:
    """The recipe."""

    preset: Preset = "default"
    """Where the defaults come from. best is slower and more accurate; original is cnn.lua's."""
    epochs: int = 20
    """Passes over the training data. --encoder and --multi-label take fewer for many rows."""
    batch_size: int | None = 64
    """Texts in one worker's batch. --preset best and some methods for many workers change it."""
    seed: int = 0
    """Decides the split, the initial weights, the order and the noise."""
    l1: float = 0.0
    """L1 penalty."""
    l2: float = 0.0
    """L2 penalty."""
    noise: float = 0.0
    """Gradient noise, divided by the root of the epoch."""
    clip_norm: float | None = None
    """Bound on the gradient's norm; inf turns off a method's default."""
    label_smoothing: float = 0.1
    """Share of the target that is spread over all labels."""
    accumulate: int = 1
    """Batches to a step, which is an update. The last of an epoch may have fewer."""
    freeze: tuple[Literal["embed", "project", "conv", "hidden", "output"], ...] = field(
        default=(), metadata={"metavar": "LAYER..."}
    )
    """Layers that stay as they start: embed (the word vectors), project, conv, hidden, output."""
    lazy_embeddings: bool = False
    """Update only the vectors of a batch's words: fast for large vocabularies."""
    bfloat16: bool = False
    """Run the network in bfloat16."""
    nonfinite: Literal["raise", "skip"] = "raise"
    """Whether a NaN or infinite step ends the run."""
    patience: int | None = None
    """Stop after this many epochs without a better validation score."""
    keep_best: bool = False
    """Keep the epoch with the best validation score; --patience implies it."""
    init_from: Path | None = None
    """Go on from this run's model, with its labels and with its settings as the defaults."""
    drop_labels: bool = False
    """With --init-from, keep only the labels that the training file has."""
    class_weight: tuple[str, ...] = field(default=(), metadata={"metavar": "LABEL=WEIGHT..."})
    """How much some labels' rows count, as in refund=3. balanced makes all labels count alike."""
    calibrate: bool = True
    """Fit the probabilities to unseen rows. Without validation rows, that trains a twin."""

    def __post_init__(self) -> None:
        _localize(self)
        _checks.counting(epochs=self.epochs, accumulate=self.accumulate)
        _checks.counting(batch_size=_checks.optional(self.batch_size))
        _checks.below_one(label_smoothing=self.label_smoothing)
        class_weights(self.class_weight)
        if self.drop_labels and self.init_from is None:
            raise OptionError("--drop-labels needs --init-from")
        if not 0 <= self.seed < 2**32:
            raise OptionError(f"seed must be from 0 to {2**32 - 1}, got {self.seed}")

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience is not None


@dataclass(frozen=True)
class Parallel:
    """Many workers. These add the optimizers downpour, eamsgd and diloco.

    With them the rate, the clipping and some other defaults follow --workers and --period.
    """

    workers: int = 1
    """Each takes its own batches of --batch-size."""
    period: int = 1
    """Steps between a worker's exchanges with the server."""
    mode: Literal["global", "local"] = "global"
    """Adaptive rules such as adam run on the server (global) or on the workers (local)."""
    synchronous: bool = False
    """The server takes all pushes at once, not in turn."""
    moving_rate: float | None = None
    """How far eamsgd pulls a worker and the centre together."""
    outer_learning_rate: float = 1.0
    """The rate of diloco's outer optimizer."""
    outer_momentum: float = 0.5
    """Its Nesterov momentum."""
    bits: int | None = None
    """8 or 4: diloco sends that many bits for each weight, and not 32."""
    fragments: int = 1
    """diloco syncs this many parts of the model in turn."""

    def __post_init__(self) -> None:
        _checks.counting(workers=self.workers, period=self.period)


@dataclass(frozen=True)
class Cluster:
    """Several processes. Start the same command for each."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: int | None = None
    """How many there are."""
    process_id: int | None = None
    """This one's number, from 0."""
    detect_cluster: bool = False
    """Let JAX find all three in Slurm, MPI, Kubernetes or a TPU pod."""


@dataclass(frozen=True)
class Ray:
    """Workers that go at their own pace, on a Ray cluster."""

    ray_address: str | None = None
    """HOST:PORT of a running cluster, or auto. Needs the extra ray."""
    shards: int | None = None
    """The parts that the server has. Without it: one."""
    test_seconds: float = 10.0
    """Time between the tester's looks at the centre."""

    def __post_init__(self) -> None:
        if self.ray_address is not None and self.shards is None:
            object.__setattr__(self, "shards", 1)  # stored, it marks a run as one on Ray
        _checks.counting(shards=_checks.optional(self.shards))
        _checks.positive(test_seconds=self.test_seconds)


@dataclass(frozen=True)
class Output:
    """The run folder."""

    out: Path | None = None
    """Where the run is stored. Without it: a new folder in runs/."""
    resume: bool = False
    """Carry on the run in --out with its stored settings; --epochs extends it."""
    from_checkpoint: int | None = None
    """Resume from this checkpoint and not the last."""
    overwrite: bool = False
    """Replace the run in --out."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. Without it: every 30 seconds."""
    tensorboard: bool = False
    """Also write TensorBoard logs."""

    def __post_init__(self) -> None:
        _localize(self)
        _checks.counting(checkpoint_every=_checks.optional(self.checkpoint_every))

    @property
    def checkpoint(self) -> bool | int:
        """What to resume from, as the argument ``resume`` of a checkpoint hook."""
        return self.resume if self.from_checkpoint is None else self.from_checkpoint


@dataclass(frozen=True)
class Settings:
    """Train a text classifier. With no options, on docstrings of Python's standard library.

    Example: optim-jax train --train train.csv --test test.csv --preset best --out runs/mine
    """

    data: Data = field(default_factory=Data)
    output: Output = field(default_factory=Output)
    training: Training = field(default_factory=Training)
    optimizer: Optimizer = field(default_factory=Optimizer)
    model: Model = field(default_factory=Model)
    files: FileOptions = field(default_factory=FileOptions)
    parallel: Parallel = field(default_factory=Parallel)
    cluster: Cluster = field(default_factory=Cluster)
    ray: Ray = field(default_factory=Ray)

    @property
    def on_ray(self) -> bool:
        return self.ray.shards is not None

    def flat(self) -> dict[str, Any]:
        """Every setting by its own name, as JSON data. Paths become absolute."""

        def plain(value: Any) -> Any:
            if isinstance(value, Path):
                return str(value.absolute())
            return list(value) if isinstance(value, tuple) else value

        return {k: plain(v) for group in vars(self).values() for k, v in vars(group).items()}

    def changed(self, **values: Any) -> "Settings":
        """A copy with other values, given by name as in :meth:`flat`."""
        groups = {}
        for name, group in vars(self).items():
            own = (spec for spec in dataclasses.fields(group) if spec.name in values)
            changes = {spec.name: _as_field(spec, values.pop(spec.name)) for spec in own}
            groups[name] = dataclasses.replace(group, **changes)
        if values:
            raise OptionError(f"there is no setting {next(iter(values))!r}")
        return Settings(**groups)
