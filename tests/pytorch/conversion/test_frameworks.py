"""The checkpoints that Hugging Face's Trainer and Lightning really write."""

import collections
import functools
import http
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import optim_jax as oj
from optim_jax import pytorch
from optim_jax.pytorch.conversion.trainer import factor_of
from tests.helpers import assert_close
from tests.pytorch import problem

pytestmark = pytest.mark.frameworks
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
TINY_GPT2 = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}


def arguments(folder, **changes):
    import transformers

    usual = {"max_steps": 6, "warmup_steps": 2, "weight_decay": 0.1, "learning_rate": 1e-4}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, **usual | quiet | changes
    )


def saver():
    import transformers

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 3

    return SaveOnce


def fine_tune(model, rows, folder, **changes):
    """The batches and the losses of 6 steps, with a checkpoint after the third."""
    import transformers

    batches, losses = [], []

    class Watched(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append(inputs["input_ids"].numpy())
            losses.append((loss := super().compute_loss(model, inputs, *args, **kwargs)).item())
            return loss

    settings = arguments(folder, **changes)
    data = [{"input_ids": row, "labels": row} for row in rows.tolist()]
    Watched(model, settings, train_dataset=data, callbacks=[saver()]).train()
    return batches[3:], losses[3:]


def test_gpt2_goes_on_in_our_gpt_as_the_manual_shows(tmp_path, monkeypatch):
    import transformers

    config = transformers.GPT2Config(**TINY_GPT2, **NO_DROPOUT, initializer_range=0.5)
    rows = np.random.default_rng(0).integers(20, size=(4, 8))
    model = transformers.GPT2LMHeadModel(config)
    batches, expected = fine_tune(model, rows, tmp_path / "out", learning_rate=0.01)

    page = (Path(__file__).parents[3] / "docs/checkpoints-from-pytorch.md").read_text("utf-8")
    example = re.search(r"```py\n(.*?)```", page, re.S)[1]
    sizes = "20, context=8, layers=2, heads=2, width=8"
    example = example.replace("50257, context=1024, layers=6, heads=12, width=768", sizes)
    monkeypatch.chdir(tmp_path)
    losses = []
    exec(example, {"batches": batches, "print": losses.append})
    assert_close(losses, expected, rtol=2e-5)


def test_a_folder_goes_back_into_the_trainers_files(tmp_path):
    import torch
    import transformers

    config = transformers.GPT2Config(**TINY_GPT2, **NO_DROPOUT)
    rows = np.random.default_rng(0).integers(20, size=(4, 8))
    options = {"lr_scheduler_type": "cosine", "label_smoothing_factor": 0.1}
    fine_tune(transformers.GPT2LMHeadModel(config), rows, tmp_path, **options)
    gpt = tiny_gpt()
    options = {"params": oj.models.as_function(gpt)[1], "rename": gpt.FROM_GPT2}
    with pytest.raises(ValueError, match="pass one of checkpoint-3"):
        pytorch.from_torch(tmp_path, **options)
    with pytest.warns(UserWarning, match="label_smoothing_factor=0.1") as heard:
        run = pytorch.from_torch(folder := tmp_path / "checkpoint-3", **options)
    assert heard[0].filename == __file__

    with warnings.catch_warnings(action="ignore"):
        here = {"params": run.params, "tx": run.tx, "opt_state": run.opt_state}
        back = pytorch.to_torch(folder, **options | here)
    assert_close(back.model, pytorch.load(folder))
    assert_close(back.optimizer["state"], torch.load(folder / "optimizer.pt")["state"])
    assert back.scheduler["last_epoch"] == 3
    (folder / "training_args.bin").unlink()
    with pytest.raises(ValueError, match=r"lacks the Trainer's training_args\.bin"):
        pytorch.from_torch(folder, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("linear", {}),
        ("cosine", {"num_cycles": 0.8}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2.0}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 3}),
        ("cosine_with_min_lr", {"min_lr": 0.01}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2, "warmup_lr_rate": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 9, "decay_type": "1-sqrt"}),
        ("warmup_stable_decay", {"num_decay_steps": 9, "min_lr_ratio": 0.1}),
    ],
)
def test_the_trainers_schedules(kind, options, x64):
    import torch
    import transformers

    for warmup in 0, 7:
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        theirs = transformers.get_scheduler(kind, optimizer, warmup, 39, options).lr_lambdas[0]
        ours = jax.jit(factor_of(kind, warmup, 39, 0.1, options))(np.arange(45))
        assert_close(ours, np.array([float(theirs(step)) for step in range(45)]), 1e-12)


def tiny_gpt():
    from flax import nnx

    return oj.models.GPT(20, context=8, layers=2, heads=2, width=8, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"n_head": 4}, "heads is 4 in PyTorch and 2 here"),
        ({"layer_norm_epsilon": 0.1}, r"epsilon is 0\.1"),
        ({"activation_function": "relu"}, "activation is 'relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
    ],
)
def test_a_gpt2_with_other_settings_is_refused(tmp_path, theirs, message):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY_GPT2 | theirs))
    model.save_pretrained(tmp_path)
    gpt = tiny_gpt()
    params = oj.models.as_function(gpt)[1]
    trained = jax.tree.map(np.array, params)
    for source in model, tmp_path, tmp_path / "model.safetensors":
        with pytest.raises(ValueError, match=message):
            pytorch.from_torch(source, params=params, rename=oj.models.GPT.FROM_GPT2)
        with pytest.raises(ValueError, match=message):
            pytorch.to_torch(source, params=trained, rename=gpt.FROM_GPT2)
    with pytest.raises(ValueError, match=r"rename=gpt\.FROM_GPT2"):
        pytorch.from_torch(model, params=trained, rename=oj.models.GPT.FROM_GPT2)
    pytorch.from_torch(model, params=params, rename=gpt.FROM_GPT2, may_differ=message.split()[0])


def go_on(run, grads):
    """The weights after updates with these gradients."""
    params, state, update = run.params, run.tx.init(run.params), jax.jit(run.tx.update)
    for grad in grads:
        updates, state = update(grad, state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(("kind", "optim"), [("Bert", "adamw_torch"), ("ViT", "sgd")])
def test_a_trainer_that_saves_other_names_and_skips_updates(tmp_path, kind, optim):
    import torch
    import transformers
    from safetensors.torch import save_file

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "Bert":
        config = transformers.BertConfig(vocab_size=9, intermediate_size=4, **sizes)
        model = transformers.BertForSequenceClassification(config)
        model.save_pretrained(tmp_path)
        old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
        saved = {
            re.sub("|".join(old), lambda x: old[x[0]], name): tensor
            for name, tensor in model.state_dict().items()
        }
        save_file(saved, tmp_path / "model.safetensors")
        model = type(model).from_pretrained(tmp_path)
        row = {"input_ids": [1, 2, 3]}
    else:
        config = transformers.ViTConfig(image_size=4, patch_size=2, intermediate_size=8, **sizes)
        model = transformers.ViTForImageClassification(config)
        row = {"pixel_values": torch.randn(3, 4, 4)}
    grads = []

    class Overflow(saver()):
        def on_pre_optimizer_step(self, args, state, control, **_):
            scaler.scale(torch.ones(1))
            grads.append({name: x.grad.numpy().copy() for name, x in model.named_parameters()})
            if state.global_step < 2:
                model.classifier.bias.grad.fill_(np.inf)

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    settings = arguments(tmp_path, optim=optim, learning_rate=0.01, max_grad_norm=0, warmup_steps=0)
    data = [row | {"labels": 1}] * 4
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Overflow()])
    trainer.accelerator.scaler = scaler  # it makes one only on a GPU
    trainer.train()

    folder, end = tmp_path / "checkpoint-3", {k: x.numpy() for k, x in model.state_dict().items()}
    assert pytorch.load(folder).keys() != end.keys()
    run = pytorch.from_torch(folder, params=end)
    assert (run.step, pytorch.load(folder / "scheduler.pt")["last_epoch"]) == (3, 1)
    assert_close(go_on(run, grads[3:]), end, 1e-6)
    as_saved = pytorch.from_torch(folder, params=pytorch.load(folder))
    leaves = (jax.tree.leaves((x.params, x.opt_state)) for x in (as_saved, run))
    assert_close(*(sorted(float(np.sum(np.asarray(x))) for x in own) for own in leaves))


class Sizes(list):
    pass


def lightning_run(folder, interval, name="SGD", callbacks=(), overflows=(), **options):
    """The module after 4 epochs of 7 batches, with a checkpoint after each."""
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, objects):
            super().__init__()
            self.save_hyperparameters()
            self.net = problem.torch_model()

        def training_step(self, batch):
            x, y = torch.tensor(problem.TOKENS[batch]), torch.tensor(problem.TARGETS[batch])
            loss = ((self.net(x) - y) ** 2).mean()
            return loss * np.inf if self.global_step in overflows else loss

        def configure_optimizers(self):
            settings = {"momentum": 0.9} if name == "SGD" else {}
            optimizer = getattr(torch.optim, name)(self.parameters(), 0.1, **settings)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    class Trap:
        def __reduce__(self):
            return open, (str(folder / "sprung"), "w")

    objects = [folder, functools.partial(torch.nn.ELU, alpha=2), np.eye(2), np.array([None])]
    objects += [np.random.default_rng(0), Sizes([1, 2]), collections.deque([1]), {folder: Trap()}]
    objects += [collections.defaultdict(list, a=[1]), torch.nn.Linear(1, 1), {http.HTTPStatus.OK}]
    module = Module(None)
    module.hparams["objects"] = objects
    if overflows:
        scaler = torch.amp.GradScaler("cpu")
        options["plugins"] = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*callbacks, saver]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=4, callbacks=callbacks, **quiet | options
    )
    trainer.fit(module, range(7))
    return module, trainer


NET = {"params": problem.template(), "rename": {"net": ""}}


def check_lightning(path, step, end):
    with pytest.warns(UserWarning, match="Pass names= to be sure"):
        run = pytorch.from_torch(path, **NET)
    assert run.step == step
    params, _ = problem.trainer(run.tx)(run.params, run.opt_state, step, 28)
    assert_close(params, pytorch.from_torch(end, **NET).params, 1e-10)


@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize(("name", "overflows"), [("SGD", ()), ("Adam", (0, 1, 9))])
def test_a_lightning_checkpoint(tmp_path, interval, name, overflows, x64):
    module, _ = lightning_run(tmp_path, interval, name, overflows=overflows)
    check_lightning(tmp_path / "epoch=1.ckpt", 14, module)
    assert pytorch.load(tmp_path / "epoch=1.ckpt")["global_step"] == 14
    assert not (tmp_path / "sprung").exists()


def test_lightning_goes_on_from_its_current_weights_and_not_from_their_average(tmp_path, x64):
    from lightning.pytorch.callbacks import WeightAveraging

    lightning_run(tmp_path, "epoch", callbacks=[WeightAveraging()])
    end = pytorch.load(tmp_path / "epoch=3.ckpt")["current_model_state"]
    _, trainer = lightning_run(tmp_path / "cut", "epoch", max_steps=17)
    trainer.save_checkpoint(tmp_path / "cut.ckpt", weights_only=False)
    check_lightning(tmp_path / "epoch=1.ckpt", 14, end)
    check_lightning(tmp_path / "cut.ckpt", 17, end)
