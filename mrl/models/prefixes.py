"""Packs whole sequences so that whatever they begin with in common is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mrl.models.attention import Segment, SharedPromptAttention
from mrl.models.budgets import KEY_BUDGETS

Ids = list[int]


@dataclass(frozen=True)
class PrefixPack:
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    attention: SharedPromptAttention
    paths: list[np.ndarray]  # for each sequence, the place in `tokens` of each of its tokens


def in_common(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(np.not_equal(first[:length], second[:length]), True)))


def pack_prefixes(sequences: Sequence[Ids], multiple: int, device: torch.device) -> PrefixPack:
    """Each sequence adds only what follows the part that it shares with the one before it."""
    tokens: Ids = []
    positions, paths = [], []
    segments: list[Segment] = []
    runs: list[tuple[int, int]] = []  # the last sequence, as the first so many tokens of each of some segments
    path = np.arange(0)
    for previous, ids in pairwise([[], *sequences]):
        shared = in_common(previous, ids)
        starts = np.cumsum([0, *(length for _, length in runs)]).tolist()
        runs = [(i, min(n, shared - start)) for (i, n), start in zip(runs, starts, strict=False) if start < shared]
        paths.append(path := np.concatenate([path[:shared], len(tokens) + np.arange(len(ids) - shared)]))
        if new := ids[shared:]:
            segments.append(Segment(len(new), tuple(runs)))
            runs.append((len(segments) - 1, len(new)))
            positions.append(np.arange(shared, len(ids)))
            tokens += new
    if padding := -len(tokens) % multiple if tokens else multiple:
        segments.append(Segment(padding))
    return PrefixPack(
        tokens=torch.tensor(tokens + [0] * padding, device=device),
        positions=torch.as_tensor(np.concatenate([*positions, np.arange(padding)]), device=device),
        attention=SharedPromptAttention(segments, device),
        paths=paths,
    )


def plan_prefix_packs(sequences: Sequence[Ids], budget: int, dp: int = 1, pp: int = 1) -> list[list[list[int]]]:
    """For each data-parallel rank, its packs as indices. In sorted order, neighbours have most in common."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    pairs = pairwise([[], *(sequences[index] for index in order)])
    new = {index: len(ids) - in_common(previous, ids) for index, (previous, ids) in zip(order, pairs, strict=True)}
    total, done = sum(new.values()), 0
    limit = min(budget, -(-total // (dp * pp))) if pp > 1 else budget  # a pack for each stage to work on
    plan: list[list[list[int]]] = [[] for _ in range(dp)]
    held = keys = 0
    for index in order:
        packs = plan[min(dp - 1, (done + new[index] // 2) * dp // total)]
        keys += len(sequences[index])
        if packs and held + new[index] <= max(limit, held) and keys <= KEY_BUDGETS * budget:
            packs[-1].append(index)
            held += new[index]
        else:
            packs.append([index])
            held = keys = len(sequences[index])
        done += new[index]
    return plan
