"""The Triton kernels. Each launcher has the contract of its namesake in torch_route."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mrl_kernels import torch_route

NO_LOGIT = tl.constexpr(torch_route.NO_LOGIT)
VOCAB_BLOCK = 4096
RUN_BLOCK = 128


@triton.jit
def softmax_stats_kernel(logits, targets, stats, rows, width, columns, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    peak = tl.full((), NO_LOGIT, tl.float32)
    total = tl.zeros((), tl.float32)
    weighted = tl.zeros((), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < columns
        z = tl.where(inside, tl.load(logits + column, mask=inside, other=0.0) * scale, NO_LOGIT)
        new_peak = tl.maximum(peak, tl.max(z))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(z - new_peak)
        weighted = decay * (weighted + (peak - new_peak) * total) + tl.sum(weights * (z - new_peak))
        total = decay * total + tl.sum(weights)
        peak = new_peak
    target = tl.load(targets + row)
    picked = tl.load(logits + target, mask=(target >= 0) & (target < columns), other=0.0) * scale
    tl.store(stats + row, peak)
    tl.store(stats + rows + row, total)
    tl.store(stats + 2 * rows + row, weighted)
    tl.store(stats + 3 * rows + row, picked)


@triton.jit
def logit_gradient_kernel(logits, targets, terms, gradient, rows, width, columns, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    peak = tl.load(terms + row)
    log_sum = tl.load(terms + rows + row)
    entropy = tl.load(terms + 2 * rows + row)
    d_logprob = tl.load(terms + 3 * rows + row)
    d_entropy = tl.load(terms + 4 * rows + row)
    z = tl.load(logits + row * width + column, mask=inside, other=0.0) * scale
    logprobs = tl.where(inside, z - peak - log_sum, 0.0)
    d_z = tl.where(column == tl.load(targets + row), d_logprob, 0.0)
    d_z -= tl.exp(logprobs) * (d_logprob + d_entropy * (logprobs + entropy))
    tl.store(gradient + row * width + column, tl.where(inside, d_z * scale, 0.0), mask=column < width)


@triton.jit
def standardize_runs_kernel(values, ends, counts, result, epsilon, BLOCK: tl.constexpr):
    count = tl.load(counts + tl.program_id(0))
    end = tl.load(ends + tl.program_id(0))
    first = tl.load(values + end - count)
    lanes = tl.arange(0, BLOCK)
    total = tl.zeros((), tl.float64)
    for start in range(end - count, end, BLOCK):
        total += tl.sum(tl.load(values + start + lanes, mask=start + lanes < end, other=first) - first)
    mean = total / count
    squares = tl.zeros((), tl.float64)
    for start in range(end - count, end, BLOCK):
        inside = start + lanes < end
        centred = tl.where(inside, tl.load(values + start + lanes, mask=inside) - first - mean, 0.0)
        squares += tl.sum(centred * centred)
    spread = tl.sqrt(squares / tl.maximum(count - 1, 1)) + epsilon
    for start in range(end - count, end, BLOCK):
        inside = start + lanes < end
        centred = tl.load(values + start + lanes, mask=inside) - first - mean
        tl.store(result + start + lanes, centred / spread, mask=inside)


def softmax_stats(logits: Tensor, targets: Tensor, columns: int, scale: float) -> Tensor:
    rows, width = logits.shape
    stats = logits.new_empty(4, rows, dtype=torch.float32)
    softmax_stats_kernel[(rows,)](logits.float(), targets, stats, rows, width, columns, scale, VOCAB_BLOCK, num_warps=8)
    return stats


def logit_gradient(
    logits: Tensor, targets: Tensor, columns: int, scale: float, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    rows, width = logits.shape
    gradient = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    grid = (rows, triton.cdiv(width, VOCAB_BLOCK))
    logit_gradient_kernel[grid](logits, targets, terms, gradient, rows, width, columns, scale, VOCAB_BLOCK, num_warps=8)
    return gradient


def standardize_runs(values: Tensor, counts: Tensor, epsilon: float) -> Tensor:
    result = torch.empty_like(values)
    standardize_runs_kernel[(len(counts),)](values, counts.cumsum(0), counts, result, epsilon, RUN_BLOCK)
    return result
