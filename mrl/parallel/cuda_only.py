"""Keeps Megatron from picking CUDA-only routines on a machine that has their packages but no GPU."""

import sys

import torch


def hide_cuda_only_packages() -> None:
    """Megatron chooses its optimizer and norms when it is imported, by what is installed."""
    if not torch.cuda.is_available():
        for name in ("transformer_engine", "apex", "amp_C"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
