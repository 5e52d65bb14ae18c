"""How far a port lands from the original: the tables in docs/benchmarks.md.

Run from the repository's root, with the torch extra: python -m benchmarks.port_errors

The rows are source text, which is both evaluated and printed, so the tables show what was run.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax.flatten_util import ravel_pytree

import optim_jax as oj
from tests.helpers import reference, reference_loss
from tests.pytorch import problem

# The constructor in both torch.optim and oj.pytorch, and the Optax port.
PYTORCH = [
    ("SGD(0.1, momentum=0.9, nesterov=True)", "sgd(0.1, 0.9, nesterov=True)"),
    ("SGD(0.1, momentum=0.9, dampening=0.5)", "sgd(0.1, 0.9)"),
    ("Adam(0.01)", "adam(0.01)"),
    ("Adam(0.01, weight_decay=0.01)", "adamw(0.01, weight_decay=0.01)"),
    ("Adam(0.01, amsgrad=True)", "amsgrad(0.01)"),
    ("AdamW(0.01)", "adamw(0.01)"),
    ("Adamax(0.01)", "adamax(0.01)"),
    ("Adagrad(0.01)", "adagrad(0.01)"),
    ("Adadelta(1.0)", "adadelta(1.0)"),
    ("RMSprop(0.01)", "rmsprop(0.01)"),
    (
        "RMSprop(0.001, momentum=0.9, centered=True)",
        "rmsprop(0.001, 0.99, centered=True, momentum=0.9)",
    ),
    ("LBFGS(0.02, max_iter=1)", "lbfgs(0.02, 100, linesearch=None)"),
    ("NAdam(0.01)", "nadam(0.01)"),
    ("RAdam(0.01)", "radam(0.01)"),
    ("Rprop(0.001)", "rprop(0.001)"),
    ("Adafactor(0.01)", "adafactor(0.01)"),
]

# The original, the number of its case in tests/reference/rules.json, and the Optax port.
TORCH7 = [
    ("`optim.sgd`", 3, "sgd(0.1, 0.9)"),
    ("mpiT `msgd`", 5, "sgd(lambda t: 0.1 / (1 + 0.05 * t), 0.9, nesterov=True)"),
    ("mpiT `rmsprop`", 6, "rmsprop(0.01, 0.95, 1e-4, centered=True, momentum=0.9)"),
    ("mpiT `adam`", 7, "adam(0.03, eps=1e-3)"),
    ("mpiT `adamax`", 8, "adamax(0.03, eps=1e-3)"),
    ("mpiT `adagrad`", 9, "adagrad(lambda t: 0.1 / (1 + 0.01 * t), eps=1e-3)"),
    ("mpiT `adadelta`", 10, "adadelta(1.0, 0.9, 1e-6)"),
    ("BigDL `Adadelta`", 11, "adadelta(1.0)"),
]

# PyTorch's scheduler, its equivalent, and the port by names where that is something else.
SCHEDULERS = [
    (
        "StepLR(opt, 30, 0.1)",
        "exponential_decay(lr, 30, 0.1, staircase=True)",
        "exponential_decay(lr, 30, 0.1)",
    ),
    (
        "MultiStepLR(opt, [30, 60], 0.1)",
        "piecewise_constant_schedule(lr, {30: 0.1, 60: 0.1})",
        None,
    ),
    ("ExponentialLR(opt, 0.97)", "exponential_decay(lr, 1, 0.97)", None),
    ("LinearLR(opt, 0.1, total_iters=20)", "linear_schedule(0.1 * lr, lr, 20)", None),
    ("PolynomialLR(opt, 100, 2)", "polynomial_schedule(lr, 0, 2, 100)", None),
    (
        "CosineAnnealingLR(opt, 100, 0.01)",
        "cosine_decay_schedule(lr, 100, 0.01 / lr)",
        "cosine_decay_schedule(lr, 100, 0.01)",
    ),
    (
        "CosineAnnealingWarmRestarts(opt, 30)",
        "lambda t: cosine_decay_schedule(lr, 30)(t % 30)",
        None,
    ),
    (
        "OneCycleLR(opt, lr, 100)",
        "piecewise_interpolate_schedule('cosine', lr / 25, {29: 25, 99: 1 / 25e4})",
        "cosine_onecycle_schedule(100, lr)",
    ),
    (
        "SequentialLR(opt, [LinearLR(opt, 0.1, 1, 10), ExponentialLR(opt, 0.9)], [10])",
        "join_schedules([linear_schedule(0.1 * lr, lr, 10), exponential_decay(lr, 1, 0.9)], [10])",
        None,
    ),
    ("LambdaLR(opt, lambda t: 1 / (1 + t))", "lambda t: lr / (1 + t)", None),
    (
        "ReduceLROnPlateau(opt, patience=10)",
        "contrib.reduce_on_plateau(patience=11)",
        "contrib.reduce_on_plateau(patience=10)",
    ),
]
RATE = 0.1


def build(text, module, **names):
    return eval(text, vars(module) | names)


def distance(start, end, target):
    """How far ``end`` is from ``target``, relative to the way from ``start``."""
    start, end, target = (ravel_pytree(tree)[0] for tree in (start, end, target))
    return float(jnp.linalg.norm(end - target) / jnp.linalg.norm(target - start))


def run(tx, loss, start, steps):
    params, state = problem.trainer(tx, loss)(start, tx.init(start), 0, steps)
    return oj.eval_params(state, params)


def pytorch_rows():
    for text, port in PYTORCH:
        name, model = text.partition("(")[0], problem.torch_model()
        options = problem.loss_options(name, {})
        start = oj.pytorch.from_torch(model, params=problem.template()).params
        optimizer = build(text.replace("(", "(params, ", 1), torch.optim, params=model.parameters())
        problem.torch_train(model, optimizer, 0, 100, **options)
        target = oj.pytorch.from_torch(model, params=start).params
        ours, theirs = (
            distance(start, run(tx, partial(problem.loss, **options), start, 100), target)
            for tx in (build(text, oj.pytorch), build(port, optax))
        )
        yield f"`{text}`", ours, f"`{port}`", theirs


def torch7_rows():
    recorded = reference("rules")
    loss, start = reference_loss(recorded["problem"]), jnp.array(recorded["problem"]["w0"])
    for original, number, port in TORCH7:
        case = recorded["cases"][number]
        yield original, *compare(case, port, loss, start, len(case["weights"]))

    recorded = reference("lbfgs")
    case = recorded["cases"][1]
    x = jnp.array(recorded["problem"]["x"]).reshape(-1, len(case["w0"]))
    signs = jnp.where(jnp.array(recorded["problem"]["y"]).ravel() > 0, 1, -1)

    def logistic(w, _):
        return jnp.mean(jnp.log1p(jnp.exp(-signs * (x @ w)))) + 0.005 * w @ w

    port = "lbfgs(0.5, 3, linesearch=None)"
    yield "`optim.lbfgs`", *compare(case, port, logistic, jnp.array(case["w0"]), case["n_iter"][-1])


def compare(case, port, loss, start, port_steps):
    arguments = ", ".join(f"{name}={value}" for name, value in case["args"].items())
    text = f"{case['optimizer']}({arguments.removeprefix('learning_rate=')})"
    target = jnp.array(case["weights"][-1])
    ours = run(build(text, oj), loss, start, len(case["weights"]))
    theirs = run(build(port, optax), loss, start, port_steps)
    return f"`{text}`", distance(start, ours, target), f"`{port}`", distance(start, theirs, target)


def scheduler_rows():
    losses = 1 / (1 + np.minimum(np.arange(100), 20))  # falls, then stays

    def rates(schedule):
        if callable(schedule):
            return np.array([schedule(jnp.asarray(t)) for t in range(100)])
        state, result = schedule.init(jnp.zeros([], float)), [RATE]
        for loss in losses[:-1]:
            rate, state = schedule.update(jnp.asarray(RATE), state, value=loss)
            result.append(rate)
        return np.array(result)

    for text, equivalent, port in SCHEDULERS:
        opt = torch.optim.SGD([torch.zeros(1)], RATE)
        scheduler, target = build(text, torch.optim.lr_scheduler, opt=opt, lr=RATE), []
        for loss in losses:
            target.append(opt.param_groups[0]["lr"])
            opt.step()
            scheduler.step(*[loss] * ("Plateau" in text))
        ours, theirs = (
            float(np.max(np.abs(rates(build(source, optax, lr=RATE)) - target)) / RATE)
            for source in (equivalent, port or equivalent)
        )
        yield f"`{text}`", f"`{equivalent}`", ours, *((f"`{port}`", theirs) if port else ("", ""))


def show(header, rows):
    def cell(x):
        if isinstance(x, str):
            return x
        return f"{100 * x:.2g}%" if 1e-4 <= x < 0.995 else f"{x:.0%}" if x > 0.9 else f"{x:.0e}"

    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(cell, row)).replace("0e+00", "0") + " |")
    print()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    torch.set_default_dtype(torch.float64)  # NAdam keeps a scalar in it
    print(f"PyTorch {torch.__version__}, JAX {jax.__version__}, Optax {optax.__version__}\n")
    show(["`torch.optim` and `oj.pytorch`", "Error", "Optax port", "Error"], pytorch_rows())
    show(["Original", "`oj`", "Error", "Optax port", "Error"], torch7_rows())
    show(["Scheduler", "Equivalent in `optax`", "Error", "Port by name", "Error"], scheduler_rows())
