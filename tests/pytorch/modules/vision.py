"""torchvision's models, beside a build of PyTorch whose compiled extensions it cannot load."""

import functools
import importlib
import sys
from pathlib import Path

import torch

# .ci/run keeps it apart, because Transformers would import it too, and fail.
INSTALLED = Path(__file__).parents[3] / "build/torchvision"


@functools.cache
def vision_models():
    if not INSTALLED.exists():
        return importlib.import_module("torchvision.models")
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    sys.path.append(str(INSTALLED))
    try:
        return importlib.import_module("torchvision.models")
    finally:
        sys.path.remove(str(INSTALLED))
        del sys.modules["torchvision"]
