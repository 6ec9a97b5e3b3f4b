"""Group-relative advantages."""

import torch
from torch import Tensor

from mrl_kernels.matmul import wide_dtype
from mrl_kernels.route import route_for

STD_EPSILON = 1e-6


def group_advantages(rewards: Tensor, group_ids: Tensor) -> Tensor:
    """(reward - mean) / (sample std + 1e-6) among rewards[N] that share an id; exactly 0 in a constant or lone group.

    Ids are any integers, in any order.
    """
    if rewards.ndim != 1 or rewards.shape != group_ids.shape:
        raise ValueError(f"expected rewards[N] and group_ids[N], got {list(rewards.shape)} and {list(group_ids.shape)}")
    advantages = torch.empty_like(rewards, dtype=wide_dtype(rewards))
    if len(rewards):
        sorted_ids, order = group_ids.sort(stable=True)
        _, counts = sorted_ids.unique_consecutive(return_counts=True)
        standardized = route_for(rewards).standardize_runs(rewards[order].double(), counts, STD_EPSILON)
        advantages[order] = standardized.to(advantages.dtype)
    return advantages
