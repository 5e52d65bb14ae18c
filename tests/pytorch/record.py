"""Record PyTorch's runs for the tests that need no PyTorch: python -m tests.pytorch.record"""

import copy
import json

from tests.pytorch.problem import RECORDED, halving, loss_options, torch_model, torch_train

CASES = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.02, "weight_decay": 0.2, "maximize": True}),
    ("Adamax", {"lr": 0.02, "betas": (0.7, 0.95), "eps": 1e-4, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.1, "eps": 1e-3}),
    ("Adadelta", {"lr": 1.0, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.01}),
    ("RMSprop", {"lr": 0.005}),
    ("RMSprop", {"lr": 0.002, "alpha": 0.9, "eps": 1e-4, "momentum": 0.7, "centered": True}),
    ("LBFGS", {"lr": 0.02, "max_iter": 2, "max_eval": 5, "history_size": 2}),
]


def record():
    import torch

    runs = []
    for name, settings in CASES:
        model = torch_model()
        optimizer = getattr(torch.optim, name)(model.named_parameters(), **settings)
        options = {"rate": halving(settings["lr"]), **loss_options(name, settings)}
        torch_train(model, optimizer, 0, 50, **options)
        middle = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        torch_train(model, optimizer, 50, 100, **options)
        runs.append({"name": name, "settings": settings, 50: middle, 100: model.state_dict()})
    everything = {"torch": torch.__version__, "start": torch_model().state_dict(), "runs": runs}
    return json.dumps(everything, default=lambda x: {"array": x.tolist()}, separators=(",", ":"))


if __name__ == "__main__":
    RECORDED.write_text(record() + "\n")
