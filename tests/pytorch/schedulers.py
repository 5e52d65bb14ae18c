"""Schedulers that both libraries can build: ``build(lr_scheduler, optimizer or base rate)``."""

import math


def warm_up_and_cosine(epoch):
    if epoch < 7:
        return (epoch + 1) / 7
    return max(0.1, 0.5 * (1 + math.cos(math.pi * min(epoch - 7, 40) / 40)))


def one(name, *arguments, **options):
    return lambda module, base: getattr(module, name)(base, *arguments, **options)


def sequence(milestones, *parts):
    return lambda module, base: module.SequentialLR(
        base, [part(module, base) for part in parts], milestones
    )


def chain(*parts):
    return lambda module, base: module.ChainedScheduler([part(module, base) for part in parts])


SINGLE = {
    "step": one("StepLR", 7, 0.5),
    "milestones": one("MultiStepLR", [30, 0, 9, 9], 0.7),
    "constant": one("ConstantLR", 0.25, 12),
    "constant for ever": one("ConstantLR", 0.25, 0),
    "linear": one("LinearLR", 0.1, 0.8, 11),
    "linear to zero": one("LinearLR", 1.0, 0.0, 50),
    "exponential": one("ExponentialLR", 0.97),
    "polynomial": one("PolynomialLR", 45, 0.9),
    "cosine": one("CosineAnnealingLR", 25),
    "cosine to a floor": one("CosineAnnealingLR", T_max=13, eta_min=0.004),
    "restarts": one("CosineAnnealingWarmRestarts", 9),
    "longer restarts": one("CosineAnnealingWarmRestarts", 2, 3, 0.002),
    "lambda": one("LambdaLR", lambda epoch: 2 ** -(epoch // 10) / (1 + epoch)),
    "python lambda": one("LambdaLR", warm_up_and_cosine),
    "listed lambda": one("LambdaLR", [1 / (1 + i % 5) for i in range(200)].__getitem__),
    "multiplicative": one("MultiplicativeLR", lambda epoch: 0.9 if epoch % 3 else 1.1),
    "cyclic": one("CyclicLR", 0.01, 0.2, 5, 8),
    "halving cyclic": one("CyclicLR", 0.01, 0.2, 4, mode="triangular2", base_momentum=0.5),
    "fading cyclic": one("CyclicLR", 0.01, 0.2, 6, mode="exp_range", gamma=0.98),
    "scaled cyclic": one("CyclicLR", 0.01, 0.2, 3, scale_fn=lambda cycle: 1 / math.sqrt(cycle)),
    "one cycle": one("OneCycleLR", 0.3, total_steps=80),
    "three phases": one("OneCycleLR", 0.3, epochs=9, steps_per_epoch=9, three_phase=True),
    "linear cycle": one(
        "OneCycleLR", 0.3, 90, pct_start=0.15, anneal_strategy="linear", cycle_momentum=False
    ),
}


def of(*names):
    return [SINGLE[name] for name in names]


COMBINED = {
    "warm-up": sequence([11], *of("linear", "cosine to a floor")),
    "four in turn": sequence([0, 10, 30], *of("step", "constant", "longer restarts", "lambda")),
    "going on": sequence([10, 40], *of("exponential", "multiplicative", "polynomial")),
    "cycle in between": sequence([10, 37], *of("linear", "one cycle", "exponential")),
    "two cycles": sequence([20], *of("cyclic", "halving cyclic")),
    "chain first": sequence([20], chain(*of("linear", "constant", "exponential")), SINGLE["step"]),
    "factors": chain(*of("constant", "exponential", "milestones", "linear", "multiplicative")),
    "chained cosine": chain(*of("linear", "cosine to a floor", "step")),
    "overwritten": chain(*of("exponential", "restarts", "step")),
    "chained cycle": chain(*of("one cycle", "exponential")),
    "chained sequence": chain(sequence([11], *of("linear", "cosine")), SINGLE["exponential"]),
}
