"""Log-probs and entropy straight from hidden states, one chunk of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mrl_kernels.matmul import add_product, operand, wide_dtype, wide_linear
from mrl_kernels.route import route_for

# The most logits held at once. A GPU needs about 2,000 rows to hide the traffic of the weight's gradient.
CHUNK_ELEMENTS = {"cuda": 2**28, "cpu": 2**24}

# (the chunk's tokens, their log-probs, their entropies) -> the chunk's share of the loss
TokenLoss = Callable[[slice, Tensor, Tensor], Tensor]


class _Head:
    """One call's operands, and the two things done to a chunk: its softmax and its gradients."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        group: dist.ProcessGroup | None,
        vocab_size: int | None,
    ) -> None:
        self.group = group if group is not None and group.size() > 1 else None
        rank, ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        vocab_size = vocab_size or len(weight) * ranks
        _check(hidden, weight, targets, temperature, vocab_size)
        self.hidden, self.weight = operand(hidden.detach()), operand(weight.detach())
        self.targets = targets.long() - rank * len(weight)
        self.columns = min(max(vocab_size - rank * len(weight), 0), len(weight))
        self.scale = 1 / temperature
        self.route = route_for(hidden)

    def chunks(self) -> list[slice]:
        tokens = len(self.hidden)
        count = -(-tokens // max(1, CHUNK_ELEMENTS[self.hidden.device.type] // len(self.weight)))
        return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]

    def new_rows(self, count: int) -> Tensor:
        return self.hidden.new_empty(count, len(self.hidden), dtype=wide_dtype(self.hidden))

    def logits(self, chunk: slice) -> Tensor:
        return wide_linear(self.hidden[chunk], self.weight)

    def softmax(self, logits: Tensor, chunk: slice) -> Tensor:
        """Rows of peak, log-sum past the peak, entropy and the target's log-prob, over the whole vocabulary."""
        stats = self.route.softmax_stats(logits, self.targets[chunk], self.columns, self.scale)
        peak, total, weighted, picked = self._merge(stats) if self.group else stats
        log_sum = total.log()
        return torch.stack([peak, log_sum, log_sum - weighted / total, picked - peak - log_sum])

    def _merge(self, stats: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        shards = [torch.empty_like(stats) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(shards, stats, group=self.group)
        peaks, totals, weighted, picked = torch.stack(shards, 1)
        peak = peaks.amax(0)
        decay = (peaks - peak).exp()
        return peak, (decay * totals).sum(0), (decay * (weighted + (peaks - peak) * totals)).sum(0), picked.sum(0)

    def backward(
        self, logits: Tensor, chunk: slice, terms: Tensor, d_hidden: Tensor | None, d_weight: Tensor | None
    ) -> None:
        d_logits = self.route.logit_gradient(
            logits, self.targets[chunk], self.columns, self.scale, terms.contiguous(), self.hidden.dtype
        )
        if d_hidden is not None:
            torch.mm(d_logits, self.weight, out=d_hidden[chunk])
        if d_weight is not None:
            add_product(d_weight, d_logits.T, self.hidden[chunk])

    def sum_over_ranks(self, d_hidden: Tensor) -> Tensor:
        if self.group:
            dist.all_reduce(d_hidden, group=self.group)
        return d_hidden


def _check(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, vocab_size: int) -> None:
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, weight, targets))
        raise ValueError(f"expected hidden[T,H], weight[V,H] and targets[T], got {shapes}")
    if hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} but weight is {weight.dtype}")
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    in_range = ((targets >= 0) & (targets < vocab_size)).all()
    message = f"targets must lie in [0, {vocab_size})"
    if targets.is_cuda:
        torch._assert_async(in_range, message)  # reading it here would stall the stream
    elif not in_range:
        raise ValueError(message)


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        head = _Head(hidden, weight, targets, *options)
        rows = head.new_rows(4)
        for chunk in head.chunks():
            rows[:, chunk] = head.softmax(head.logits(chunk), chunk)
        ctx.save_for_backward(hidden, weight, targets, rows)
        ctx.options = options
        return rows[3].clone(), rows[2].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, rows = ctx.saved_tensors
        head = _Head(hidden, weight, targets, *ctx.options)
        terms = torch.stack([*rows[:3], d_logprobs, d_entropy])
        d_hidden = head.hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = rows.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        for chunk in head.chunks():
            head.backward(head.logits(chunk), chunk, terms[:, chunk], d_hidden, d_weight)
        return None if d_hidden is None else head.sum_over_ranks(d_hidden), d_weight, None, None, None, None


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float = 1.0,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-prob of targets[T] and the entropy under softmax(hidden[T,H] @ weight[V,H].T / temperature).

    Both are differentiable; the backward pass recomputes the logits. With `group`, each rank passes the same
    hidden states and its equal share of the weight's rows. Rows from `vocab_size` on are padding.
    """
    return _LinearLogprobs.apply(hidden, weight, targets, temperature, group, vocab_size)


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_loss: TokenLoss,
    weight_grad: Tensor,
    temperature: float = 1.0,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """linear_logprobs and its backward pass in one sweep, for a loss that is a sum over tokens.

    Three matrix products replace four, since no logits are recomputed. The gradient of the summed `token_loss`
    is added to `weight_grad`, and its gradient at `hidden` is returned.
    """
    head = _Head(hidden, weight, targets, temperature, group, vocab_size)
    d_hidden = head.hidden.new_empty(hidden.shape)
    for chunk in head.chunks():
        logits = head.logits(chunk)
        rows = head.softmax(logits, chunk)
        with torch.enable_grad():
            inputs = rows[3].clone().requires_grad_(), rows[2].clone().requires_grad_()
            gradients = torch.autograd.grad(token_loss(chunk, *inputs), inputs, materialize_grads=True)
        head.backward(logits, chunk, torch.stack([*rows[:3], *gradients]), d_hidden, weight_grad)
        del logits  # before the next chunk's are made
    return head.sum_over_ranks(d_hidden).to(hidden.dtype)
