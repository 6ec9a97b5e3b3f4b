"""Draws tokens from logits. Each draw is a function of one uniform number, so batching cannot change it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mrl.types import Fire, Sampling
from mrl_kernels import uses_triton

# Nearly every nucleus lies within this many tokens, which spares sorting the vocabulary.
LIKELY_NUCLEUS = 512
CDF_BLOCK = 128


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens[B,n] for logits[B,V] and uniforms[B,n], with log-probs after temperature and before top-k and top-p."""
    if uses_triton(logits):
        from mrl_kernels.sampler import sample  # late: macOS has no Triton

        return sample(logits, uniforms, sampling.temperature, sampling.top_k, sampling.top_p)
    scaled = logits if sampling.logprob_temperature == 1 else logits / sampling.logprob_temperature
    if sampling.temperature and sampling.top_k is None and sampling.top_p == 1:
        tokens = _invert_cdf(probs := scaled.softmax(-1), uniforms)
        return tokens, probs.gather(1, tokens).log()
    logprobs = scaled.log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand_as(uniforms)
    else:
        probs, candidates = _truncate(logprobs, sampling.top_k, sampling.top_p)
        tokens = candidates.gather(1, _invert_cdf(probs, uniforms))
    return tokens, logprobs.gather(1, tokens)


def draw_hot(logits: Tensor, uniforms: Tensor, fire: Fire) -> tuple[Tensor, Tensor]:
    """FIRE's first tokens, with their log-probs under the hot distribution."""
    top, candidates = logits.topk(min(fire.top_k, logits.shape[1]))
    picks, logprobs = draw(top, uniforms, Sampling(1, fire.temperature))
    return candidates.gather(1, picks), logprobs


def _truncate(logprobs: Tensor, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    """Top-k, then the fewest tokens that hold top_p of what is left, as in Hugging Face."""
    vocab = logprobs.shape[1]
    top, candidates = logprobs.topk(min(top_k or LIKELY_NUCLEUS, vocab))
    if not top_k and (top.exp().sum(-1) < top_p).any():
        top, candidates = logprobs.sort(descending=True)
    probs = top.softmax(-1) if top_k else top.exp()
    if top_p < 1:
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= top_p, 0)
    return probs, candidates


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Finds a block of tokens and then the token, since a running sum is ten times slower than a plain one."""
    vocab, count = weights.shape[1], weights.shape[1] // CDF_BLOCK
    blocks, tail = weights.tensor_split([count * CDF_BLOCK], 1)
    sums = torch.cat([blocks.unflatten(1, (count, CDF_BLOCK)).sum(2), tail.sum(1, keepdim=True)], 1)
    ends = sums.double().cumsum(1)
    # 1 - u lies in (0, 1], so the first place that reaches it has weight.
    targets = (1 - uniforms) * ends[:, -1:]
    chosen = _first_to_reach(ends, targets)
    places = chosen[..., None] * CDF_BLOCK + torch.arange(CDF_BLOCK, device=weights.device)
    tokens = places.clamp(max=vocab - 1)
    within = (weights.gather(1, tokens.flatten(1)).view_as(places) * (places < vocab)).double().cumsum(2)
    rest = targets - F.pad(ends, (1, 0)).gather(1, chosen)
    return tokens.gather(2, _first_to_reach(within, rest[..., None].minimum(within[..., -1:])))[..., 0]


def _first_to_reach(sums: Tensor, targets: Tensor) -> Tensor:
    """NaN weights find no place; their log-probs report it."""
    return torch.searchsorted(sums, targets).clamp_(max=sums.shape[-1] - 1)
