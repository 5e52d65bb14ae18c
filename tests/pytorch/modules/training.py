"""Training one case in PyTorch and here."""

import numpy as np
import torch

import optim_jax as oj
from optim_jax.step.batches import on_host


def torch_loss(case, batch):
    if not case.criterion:
        return case.model(**batch).loss
    inputs, targets = batch
    if isinstance(inputs, dict):
        output = case.model(**inputs)
    else:
        output = case.model(*inputs) if isinstance(inputs, tuple) else case.model(inputs)
    logits = getattr(output, "logits", output)
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def torch_steps(case, optimizer, batches, scheduler=None, max_norm=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        (loss := torch_loss(case, batch)).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(case.model.parameters(), max_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def criterion(output, targets):
    return oj.layers.cross_entropy(getattr(output, "logits", output), targets, channels_last=True)


def imported(case, optimizer, batch, **options):
    example = batch[0] if case.criterion else batch
    return oj.pytorch.from_torch(case.model, optimizer, example=example, **options)


def our_steps(case, run, batches, **options):
    options |= {"criterion": criterion} if case.criterion else {}
    step = oj.make_train_step(run.forward, run.tx, **options)
    state, losses = step.init(run), []
    for batch in batches:
        state, metrics = step(state, on_host(batch))
        losses.append(float(np.mean(metrics["loss"])))
    return state, losses


def largest_error(model, state):
    """Among the weights and the buffers."""
    ours = state.params | (state.model_state or {})
    theirs = dict(model.named_parameters()) | {
        k: model.get_buffer(k) for k in state.model_state or {}
    }
    assert ours.keys() == theirs.keys()
    return max(np.abs(ours[name] - x.detach().numpy()).max() for name, x in theirs.items())
