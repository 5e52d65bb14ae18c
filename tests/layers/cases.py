"""Calls of the layers, on awkward shapes and masks."""

from types import SimpleNamespace

import numpy as np

RNG = np.random.default_rng(0)
CASES = {}


def normal(*shape):
    return RNG.normal(size=shape)


def case(name, function, *arguments, **options):
    """An argument that is a tuple of sizes in a list stands for an array of that shape."""
    values = [normal(*x[0]) if isinstance(x, list) else x for x in arguments]
    CASES[f"{function}-{name}"] = SimpleNamespace(function=function, values=values, options=options)


def is_weight(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def bound(library, own, convert=lambda x: x):
    """The case as a function of its floating-point arrays, and those arrays."""

    def fn(*weights):
        given = iter(weights)
        values = [next(given) if is_weight(x) else convert(x) for x in own.values]
        options = {name: convert(x) for name, x in own.options.items()}
        if own.function == "batch_norm":  # its statistics stand before its weights
            values[1:1] = options.pop("running_mean"), options.pop("running_var")
        return getattr(library, own.function)(*values, **options)

    return fn, [x for x in own.values if is_weight(x)]


case("rows", "linear", [(4, 3, 5)], [(7, 5)], [(7,)])
case("vector", "linear", [(5,)], [(2, 5)])
for inputs, outputs in (2, 128), (128, 1), (9, 128), (128, 9):
    case(f"{inputs} to {outputs}", "linear", [(512, inputs)], [(outputs, inputs)])
case("empty", "linear", [(0, 5)], [(2, 5)])

case("exact", "gelu", 4 * normal(4, 9))
case("tanh", "gelu", 4 * normal(4, 9), approximate="tanh")

IDS = RNG.integers(6, size=(4, 5))
case("repeats", "embedding", IDS, [(6, 3)])
case("padding", "embedding", IDS, [(6, 3)], padding_idx=-2)

case("usual", "layer_norm", 100 + normal(4, 3, 5), (5,), [(5,)], [(5,)])
case("two axes", "layer_norm", [(4, 3, 5)], (3, 5), eps=0.1)
case("usual", "rms_norm", [(4, 3, 5)], (5,), [(5,)])
case("tiny", "rms_norm", 1e-8 * normal(4, 2, 3), (2, 3))

STATISTICS = {"running_mean": normal(3), "running_var": normal(3) ** 2 + 0.1}
AFFINE = [(3,)], [(3,)]
case("training", "batch_norm", 5 + normal(4, 3, 5, 2), *AFFINE, training=True, **STATISTICS)
case("rows", "batch_norm", [(2, 3)], None, None, training=True, momentum=0.7, **STATISTICS)
case("evaluation", "batch_norm", [(4, 3, 5)], *AFFINE, eps=0.01, **STATISTICS)

LABELS = np.where(IDS == 5, -100, IDS)
WEIGHT = normal(5) ** 2
case("usual", "cross_entropy", 1000 + 9 * normal(4, 5), LABELS[:, 0].clip(0))
case("ignored", "cross_entropy", [(4, 5, 5)], LABELS, weight=WEIGHT)
case("smoothed", "cross_entropy", [(4, 5, 5)], LABELS, weight=WEIGHT, label_smoothing=0.2)
case("each", "cross_entropy", [(4, 6, 5)], IDS, ignore_index=2, reduction="none")
case("one", "cross_entropy", [(5,)], np.array(3), reduction="sum")
case(
    "hidden", "cross_entropy", np.where(np.eye(4), -np.inf, normal(4, 4)), np.arange(4)[::-1].copy()
)
case("soft", "cross_entropy", [(4, 5)], normal(4, 5) ** 2, weight=WEIGHT, label_smoothing=0.1)

case("3 by 3", "conv", [(4, 5, 6, 7)], [(4, 5, 3, 3)], [(4,)], padding=1)
case("strided", "conv", [(4, 3, 9, 8)], [(5, 3, 3, 2)], stride=(2, 3), padding=(2, 0))
case("dilated", "conv", [(4, 6, 9, 8)], [(2, 6, 3, 2)], stride=(1, 2), dilation=2, padding=3)
case("same", "conv", [(4, 3, 6, 5)], [(2, 3, 4, 2)], padding="same", dilation=(1, 3))
case("1 by 1", "conv", [(4, 3, 5, 5)], [(6, 3, 1, 1)], stride=2)
case("whole", "conv", [(4, 2, 3, 3)], [(3, 2, 3, 3)], padding="valid")
case("large", "conv", [(4, 1, 12, 12)], [(2, 1, 9, 9)], padding=4)
case("groups", "conv", [(4, 6, 5, 5)], [(4, 3, 3, 3)], [(4,)], groups=2)
case("depthwise", "conv", [(4, 3, 7, 6)], [(6, 1, 3, 3)], stride=2, padding=1, groups=3)
case("1d", "conv", [(4, 5, 11)], [(3, 5, 4)], padding=2)
case("1d unbatched", "conv", [(2, 11)], [(8, 2, 3)], [(8,)])
case("3d", "conv", [(4, 3, 4, 5, 3)], [(2, 3, 2, 3, 2)], stride=(1, 2, 1), padding=1)

TIES = RNG.integers(3, size=(4, 2, 7, 8)).astype(float)
case("ties", "max_pool", TIES, 3, 2, 1)
case("ceil", "max_pool", [(4, 2, 7, 6)], (2, 3), (2, 4), 1, ceil_mode=True)
case("dilated", "max_pool", [(4, 2, 9, 8)], 2, 3, 1, 2, ceil_mode=True)
case("wide", "max_pool", TIES.reshape(4, 2, -1), 11, 5, 2)
case("3d", "max_pool", [(4, 2, 4, 5, 4)], 2)
case("padded", "avg_pool", [(4, 2, 7, 8)], 3, 2, 1, ceil_mode=True)
case("unpadded", "avg_pool", [(4, 2, 7, 6)], (2, 3), (2, 4), 1, True, False)
case("wide", "avg_pool", [(4, 2, 25)], 11, 5, 2, True)
case("uneven", "adaptive_avg_pool", [(4, 2, 7, 3)], (3, 5))
case("global", "adaptive_avg_pool", [(4, 2, 6, 4)], (1, 2))


def attention(name, query, key, mask=None, value=None, **options):
    case(name, "attention", [query], [key], [value or key], mask, **options)


def mask(*shape):
    """The first query may see nothing."""
    seen = RNG.random(shape) < 0.6
    seen[..., 0, :] = shape[-2] == 1
    return seen


attention("causal", (4, 2, 5, 3), (4, 2, 5, 3), is_causal=True)
attention("blocks", (1, 2, 131, 2), (1, 2, 131, 2), is_causal=True)
attention("more queries", (1, 1, 140, 2), (1, 1, 80, 2), is_causal=True)
attention("more keys", (4, 2, 3, 3), (4, 2, 7, 3), value=(4, 2, 7, 5), is_causal=True, scale=2.0)
attention("masked", (4, 2, 5, 3), (4, 2, 6, 3), mask(4, 1, 5, 6))
attention(
    "padding", (4, 2, 130, 2), (4, 2, 130, 2), mask(4, 1, 130, 130)[:, :, 1:2], is_causal=True
)
attention("bias", (4, 2, 5, 3), (4, 2, 6, 3), np.where(mask(2, 5, 6), normal(2, 5, 6), -np.inf))
attention("groups", (4, 6, 5, 3), (4, 2, 4, 3), mask(6, 5, 4))
attention("matrices", (5, 3), (6, 3), normal(1, 6))
attention("broadcast", (2, 3, 2, 5, 3), (1, 3, 2, 6, 3), mask(2, 1, 1, 5, 6))
attention("long", (2, 2, 260, 2), (2, 1, 260, 2), normal(2, 260, 260), is_causal=True)
attention("in parts", (2, 3, 1200, 1), (2, 3, 1200, 1), mask(2, 1, 1200, 1200)[:, :, 1:2])

for kind, gates in ("lstm", 4), ("gru", 3):
    WEIGHTS = [(gates * 3, 2)], [(gates * 3, 3)], [(gates * 3,)], [(gates * 3,)]
    FIRST = (normal(4, 3), normal(4, 3)) if kind == "lstm" else normal(4, 3)
    LENGTHS = np.array([5, 1, 3, 4])
    case("usual", kind, [(4, 5, 2)], *WEIGHTS, batch_first=True)
    case("one step", kind, [(1, 4, 2)], *WEIGHTS[:2], state=FIRST)
    LARGE = [(gates * 300, 2)], normal(gates * 300, 300) / 17
    case("large", kind, [(3, 4, 2)], *LARGE)
    case("reverse", kind, [(5, 4, 2)], *WEIGHTS, reverse=True)
    case("lengths", kind, [(5, 4, 2)], *WEIGHTS, state=FIRST, lengths=LENGTHS)
    case("packed reverse", kind, [(6, 4, 2)], *WEIGHTS, state=FIRST, lengths=LENGTHS, reverse=True)
