"""Hugging Face's models in the engine: their loss, padding, LoRA, meshes and fine-tuning."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optim_jax as oj
from optim_jax.step.batches import on_host
from tests.accelerators.h100 import compile_for_h100
from tests.meshes import both_kinds, compilations, mesh_of, shard, share_of_one_device
from tests.pytorch.modules import architectures
from tests.pytorch.modules.architectures import tokens
from tests.pytorch.modules.training import imported, largest_error, our_steps, torch_steps

frameworks = pytest.mark.frameworks
UNCHECKED = ["outputs", "gradients"]


def start(build, *args, **settings):
    torch.manual_seed(0)
    case = build(*args, **settings)
    optimizer = torch.optim.AdamW(case.model.train().parameters(), eps=1e-6)
    return case, optimizer, imported(case, optimizer, case.batch(), may_differ=UNCHECKED)


@frameworks
def test_a_loader_of_many_lengths_compiles_few_times_and_trains_as_in_pytorch():
    case, optimizer, run = start(architectures.gpt2, n_layer=1)
    batches = [tokens(length=length) for length in [*range(11, 33), *range(65, 71)]]
    with compilations() as names:
        result = oj.Engine(run.forward, run.tx).train(run, batches, log_every=1)
    assert names.count("jit(step)") == 3  # 16, 32 and the model's limit of 70
    losses = [record["loss"] for record in result.history]
    np.testing.assert_allclose(losses, torch_steps(case, optimizer, batches), atol=1e-5)
    assert largest_error(case.model, result.state) < 1e-5

    step = oj.make_train_step(run.forward, run.tx)
    assert step.pad(on_host(tokens()))["labels"].shape == (4, 10)  # the example's own length
    batch = on_host(tokens(length=12))
    assert step.predict(run.params, batch).logits.shape == (4, 12, 50)
    for options in {"pad": False}, {"criterion": lambda output, labels: output.logits.sum()}:
        assert oj.make_train_step(run.forward, run.tx, **options).pad(batch) is batch


@frameworks
def test_a_model_whose_loss_padding_changes_gets_none():
    model = architectures.bert("BertForQuestionAnswering", num_hidden_layers=1).model
    answers = dict.fromkeys(["start_positions", "end_positions"], torch.ones(4).long())
    example = tokens(labels=None) | answers
    assert (
        oj.pytorch.from_torch(model, example=example, may_differ=UNCHECKED).forward.padding is None
    )


@frameworks
def test_its_own_loss_counts_tokens_for_metrics_and_accumulation():
    case, optimizer, run = start(architectures.gpt2, n_layer=1)
    batches = [tokens(), tokens()]
    whole = {key: torch.cat([x[key] for x in batches]) for key in batches[0]}
    theirs, ours = case.model(**whole), run.forward(run.params, whole)
    assert list(ours) == ["loss", "logits"]
    np.testing.assert_allclose(ours.logits, theirs.logits.detach(), atol=1e-5)

    metrics = {"accuracy": oj.metrics.accuracy, "perplexity": oj.metrics.perplexity()}
    engine = oj.Engine(run.forward, run.tx, metrics=metrics, accumulate=2)
    labels = whole["labels"][:, 1:]
    hits = (theirs.logits[:, :-1].argmax(-1) == labels)[labels >= 0].float().mean()
    expected = {"loss": theirs.loss, "accuracy": hits, "perplexity": theirs.loss.exp()}
    nothing = batches[0] | {"labels": torch.full((4, 10), -100)}
    scores = engine.evaluate(run.params, [*batches, nothing])
    for name, value in expected.items():
        assert scores[name] == pytest.approx(value.item(), rel=1e-5)
    torch_steps(case, optimizer, [whole])
    assert largest_error(case.model, engine.train(run, batches).state) < 1e-5


@frameworks
def test_lora_trains_only_its_adapters_and_goes_back():
    import peft
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    case = architectures.gpt2()
    case = case._replace(model=peft.get_peft_model(case.model.eval(), config))
    adapters = {k: x for k, x in case.model.named_parameters() if x.requires_grad}
    optimizer = torch.optim.AdamW(adapters.values(), 0.01, eps=1e-6)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 3, 10)
    batches = [tokens() for _ in range(6)]
    with pytest.warns(UserWarning, match=r"its base_model\.model is not.*call model\.train"):
        oj.pytorch.from_torch(case.model, example=batches[0], may_differ=UNCHECKED)
    case.model.train()
    run = imported(case, optimizer, batches[0], scheduler=scheduler)
    state, losses = our_steps(case, run, batches)
    assert sum(x.size for x in jax.tree.leaves(state.opt_state) if x.ndim) == 2 * 2 * 2 * (16 + 48)
    np.testing.assert_allclose(losses, torch_steps(case, optimizer, batches, scheduler), atol=1e-5)
    assert largest_error(case.model, state) < 1e-5
    run.write_back(state)
    ours = run.forward(state.params, batches[0]).logits
    merged = case.model.merge_and_unload()(**batches[0]).logits
    np.testing.assert_allclose(ours, merged.detach(), atol=1e-5)


@frameworks
@both_kinds
def test_gpt2_trains_sharded_over_four_devices(kind):
    case, optimizer, run = start(architectures.gpt2, n_layer=1)
    mesh, batches = mesh_of(kind, data=4), [tokens() for _ in range(3)]
    params = {k: shard(x, mesh, *[None] * (x.ndim - 1), "data") for k, x in run.params.items()}
    sharded = [{k: shard(x, mesh, "data") for k, x in on_host(batch).items()} for batch in batches]
    engine = oj.Engine(run.forward, run.tx, metrics={"accuracy": oj.metrics.accuracy})
    state = engine.train(params, sharded).state
    assert share_of_one_device([x for x in jax.tree.leaves(state[:2]) if x.ndim]) == 0.25
    torch_steps(case, optimizer, batches)
    assert largest_error(case.model, state) < 1e-5
    case.model.lm_head.reset_parameters()
    run.write_back(state)
    assert largest_error(case.model, state) == 0


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_gpt2_compiles_for_an_h100_with_no_copy_of_its_state(dropout):
    _, _, run = start(architectures.gpt2, dropout, n_embd=256, n_head=4, n_layer=1)
    step = oj.make_train_step(run.forward, run.tx, clip_norm=1.0, compute_dtype=jnp.bfloat16)
    batch = on_host(tokens(length=64))
    program = compile_for_h100(step.jitted, jax.eval_shape(step.init, run.params), batch)
    matrices = [
        x for x in run.params.values() if x.shape != (256, 256)
    ]  # 256 tokens have that shape
    assert (program.copies_of(matrices), program.branches) == ([], {"conds": 0, "loops": 0})


@frameworks
@pytest.mark.parametrize("name", ["distilgpt2", "distilbert-base-uncased"])
def test_a_pretrained_model_is_fine_tuned_killed_resumed_and_saved(name, tmp_path):
    script = [sys.executable, Path(__file__).with_name("fine_tuning.py"), name]
    environment = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE}
    assert subprocess.run([*script, "killed"], **environment).returncode == -signal.SIGKILL
    first, last, reopened, steps = map(
        float, subprocess.run(script, check=True, **environment).stdout.split()
    )
    assert last < 0.9 * first
    assert reopened == pytest.approx(last, rel=1e-4)
    assert steps == 3  # after the resume
