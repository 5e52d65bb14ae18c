"""Puts PyTorch on the device that JAX has, and gives its matrix products JAX's precision there."""

import os

import torch

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")

if DEVICE == "cuda":
    # By default JAX multiplies float32 in TF32, and PyTorch does so only in convolutions.
    torch.set_float32_matmul_precision("high")
