"""Turns rewards into advantages."""

from collections.abc import Sequence

import torch

from mrl.types import Sample
from mrl_kernels import group_advantages


def assign_advantages(samples: Sequence[Sample], device: torch.device) -> None:
    """A sample without a reward gets none, and does not shift its group's baseline."""
    scored = [sample for sample in samples if sample.reward is not None]
    rewards = torch.tensor([sample.reward for sample in scored], dtype=torch.float64, device=device)
    groups = torch.tensor([sample.group for sample in scored], dtype=torch.int64, device=device)
    for sample, advantage in zip(scored, group_advantages(rewards, groups).tolist(), strict=True):
        sample.advantage = advantage
