"""The checkpoints that Hugging Face's Trainer and Lightning really write."""

import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import optim_jax as oj
from optim_jax import pytorch
from optim_jax.pytorch.conversion.warmups import factor_of
from tests.helpers import assert_close
from tests.pytorch import problem

pytestmark = pytest.mark.frameworks
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
TEXT = (
    "The river rose for three days, and on the fourth the ferry stopped. Those who had to cross "
    "walked upstream to the old bridge, which took until noon. The miller lent them his cart, the "
    "baker sent bread, and by evening everyone had a story about the year when the water came. "
)


def fine_tune(model, rows, folder, **arguments):
    """The batches and the losses of 6 steps, with a checkpoint after the third."""
    import transformers

    batches, losses = [], []

    class Watched(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append(inputs["input_ids"].numpy())
            losses.append((loss := super().compute_loss(model, inputs, *args, **kwargs)).item())
            return loss

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 3

    usual = {"max_steps": 6, "warmup_steps": 2, "weight_decay": 0.1, "learning_rate": 1e-4}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, **usual | quiet | arguments
    )
    data = [{"input_ids": row, "labels": row} for row in rows.tolist()]
    Watched(model, settings, train_dataset=data, callbacks=[SaveOnce()]).train()
    return batches[3:], losses[3:]


def test_distilgpt2_goes_on_in_our_gpt_as_the_manual_shows(tmp_path, monkeypatch):
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT)
    rows = np.reshape(
        transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"][:48], (4, 12)
    )
    batches, expected = fine_tune(model, rows, tmp_path / "out")
    del model

    page = (Path(__file__).parents[2] / "docs/checkpoints-from-pytorch.md").read_text("utf-8")
    example = re.search(r"```py\n(.*?)```", page, re.S)[1]
    assert len([line for line in example.splitlines() if line and "import " not in line]) <= 12
    monkeypatch.chdir(tmp_path)
    losses = []
    exec(example, {"batches": batches, "print": losses.append})
    assert_close(losses, expected, rtol=2e-5)


def test_a_folder_goes_back_into_the_trainers_files(tmp_path):
    import torch
    import transformers
    from flax import nnx

    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2, **NO_DROPOUT
    )
    rows = np.random.default_rng(0).integers(20, size=(4, 8))
    options = {"lr_scheduler_type": "cosine", "label_smoothing_factor": 0.1}
    fine_tune(transformers.GPT2LMHeadModel(config), rows, tmp_path, **options)
    gpt = oj.models.GPT(20, context=8, layers=2, heads=2, width=8, rngs=nnx.Rngs(0))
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


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_a_lightning_checkpoint(tmp_path, interval, x64):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()  # a Path, which is no tensor or number
            self.net = problem.torch_model()

        def training_step(self, batch):
            x, y = torch.tensor(problem.TOKENS[batch]), torch.tensor(problem.TARGETS[batch])
            return ((self.net(x) - y) ** 2).mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    module = Module(tmp_path)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=[saver], **quiet)
    trainer.fit(module, range(7))

    options = {"params": problem.template(), "rename": {"net": ""}}
    with pytest.warns(UserWarning, match="Pass names= to be sure"):
        run = pytorch.from_torch(tmp_path / "epoch=1.ckpt", **options)
    assert run.step == 14
    params, _ = problem.trainer(run.tx)(run.params, run.opt_state, 14, 28)
    assert_close(params, pytorch.from_torch(module, **options).params, 1e-10)
