"""The manual's Python runs, each page in one namespace, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def marks_of(page):
    signs = {"import torch": "torch", "train_on_ray": "ray", "oj.compare": "slow", "GPT(": "slow"}
    signs |= {"oj.minimize": "slow", "oj.curve_fit": "slow", "SaveToNumPy": "slow"}
    signs |= {"ignite": "frameworks", "transformers": "frameworks", ".export(": "slow"}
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


def test_the_manuals_first_model_learns():
    text = (ROOT / "docs/training.md").read_text("utf-8")
    example = re.search(r"```python\n(.*?)```", text, re.S)[1]
    exec(example, namespace := {})
    assert namespace["run"].history[-1]["valid_accuracy"] > 0.9
