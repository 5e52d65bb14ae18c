"""The manual's Python runs, each page in one namespace, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

import optim_jax as oj

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def marks_of(page):
    signs = {"import torch": "torch", "train_on_ray": "ray", "oj.compare": "slow", "GPT(": "slow"}
    signs |= {"oj.minimize": "slow", "SaveToNumPy": "slow", "ignite": "frameworks"}
    return [getattr(pytest.mark, mark) for sign, mark in signs.items() if sign in code_of(page)]


@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.name, marks=marks_of(x)) for x in PAGES if code_of(x)]
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    if request.node.get_closest_marker("ray"):
        monkeypatch.setenv("RAY_ADDRESS", request.getfixturevalue("address"))
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "runs/mine")
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_training_ones_own_model_with_a_hook_takes_under_15_lines():
    text = (ROOT / "docs/training.md").read_text("utf-8")
    example = re.search(r"```python\n(.*?)```", text, re.S)[1]
    assert len([line for line in example.splitlines() if line]) < 15
    exec(example, namespace := {})
    assert namespace["run"].history[-1]["valid_accuracy"] > 0.9


def test_every_public_name_has_a_docstring():
    for module in (
        oj,
        oj.hooks,
        oj.metrics,
        oj.pytorch,
        oj.pytorch.lr_scheduler,
        oj.models,
        oj.text,
    ):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_the_manual_warns_against_reduce_on_plateau_in_the_step():
    text = " ".join((ROOT / "docs/from-torch.md").read_text("utf-8").split())
    assert "Do not give `reduce_on_plateau` to `make_train_step`" in text


def test_the_ported_script_is_no_longer_than_ignites():
    text = (ROOT / "docs/porting-a-script.md").read_text("utf-8")
    _, ignite, ours = re.findall(r"```python\n(.*?)```", text, re.S)
    assert len(ours) < len(ignite)
    assert len(ours.splitlines()) <= len(ignite.splitlines())
