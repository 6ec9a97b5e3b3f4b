"""Turns a batch of scored samples into optimizer updates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mrl.algos.grpo import TokenInputs, can_move_gradient, token_terms
from mrl.config.schema import Config
from mrl.errors import UserError
from mrl.models.packing import Pack
from mrl.models.sharded import ShardedModel
from mrl.train.optimizer import Optimizer
from mrl.train.stopwatch import Stopwatch
from mrl.types import Metrics, Sample
from mrl_kernels import linear_token_loss

MAX_SKIPPED_IN_A_ROW = 3


@dataclass
class MiniBatch:
    """The samples of one update that can move its gradient. `tokens` counts the skipped ones' too."""

    samples: list[Sample]
    tokens: int
    old_logprobs: list[np.ndarray] = field(default_factory=list)
    reference_logprobs: list[np.ndarray] = field(default_factory=list)


class Learner:
    def __init__(
        self, config: Config, policy: ShardedModel, reference: ShardedModel | None, temperature: float
    ) -> None:
        self.algorithm, self.fire = config.algorithm, config.rollout.fire
        self.policy, self.reference, self.temperature = policy, reference, temperature
        self.optimizer = Optimizer(policy, config.optim)
        self.skipped_in_a_row = 0

    def learn(self, samples: Sequence[Sample], step: int, watch: Stopwatch) -> Metrics:
        batches = self.prepare(samples, watch)
        lr = self.optimizer.learning_rate(step)
        sums, norms = [], []
        for batch in batches:
            with watch("train"):
                sums.append(self.backward(batch))
            with watch("optimizer"):
                norms.append(self.optimizer.step(lr))
            self._watch_for_divergence(norms[-1])
        return {"lr": lr} | self._metrics(samples, batches, sums, norms)

    def idle_tensors(self) -> list[Tensor]:
        """What only an update needs."""
        return [*self.optimizer.state_tensors(), *(self.reference.gpt.parameters() if self.reference else ())]

    def prepare(self, samples: Sequence[Sample], watch: Stopwatch) -> list[MiniBatch]:
        """Splits whole groups over the updates, and takes the log-probs that must come before any of them."""
        groups = list(dict.fromkeys(sample.group for sample in samples))
        batches = []
        for share in map(set, np.array_split(groups, min(self.algorithm.updates_per_rollout, len(groups)))):
            scored = [sample for sample in samples if sample.group in share and sample.reward is not None]
            active = [sample for sample in scored if can_move_gradient(sample.advantage, self.algorithm)]
            batches.append(MiniBatch(active, _response_tokens(scored)))
        with watch("old_logprobs"):
            for batch in batches[1:]:
                batch.old_logprobs = self.policy.logprobs(batch.samples, self.temperature)
        with watch("reference"):
            for batch in batches if self.reference else ():
                assert self.reference
                batch.reference_logprobs = self.reference.logprobs(batch.samples, self.temperature)
        return batches

    def backward(self, batch: MiniBatch) -> dict[str, float]:
        """Leaves the batch's gradient in the optimizer. Returns each of the loss's terms, summed over all tokens."""
        policy = self.policy
        sums: dict[str, Tensor | float] = defaultdict(float)
        correct_fire = self.fire is not None and self.fire.correction == "truncated"

        def head(members: list[int], packed: Pack, hidden: Tensor) -> Tensor:
            inputs = self._token_inputs(batch, members)

            def token_loss(tokens: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
                terms = token_terms(logprobs, entropy, inputs[tokens], self.algorithm, correct_fire)
                for name, values in terms.items():
                    sums[name] += values.detach().sum(dtype=torch.float64)
                return terms["loss"].sum() / batch.tokens

            weight = policy.head_weight
            return linear_token_loss(
                hidden, weight, packed.targets, token_loss, weight.main_grad, self.temperature, **policy.vocab_sharding
            )

        self.optimizer.zero_grad()
        computed = policy.run(batch.samples, head, backward=True)
        self.optimizer.reduce_gradients()
        shares = policy.world.gather({k: float(v) for k, v in sums.items()} if policy.groups.tp.rank() == 0 else {})
        return _add_up([*shares, {"computed": computed}])

    def _token_inputs(self, batch: MiniBatch, members: list[int]) -> TokenInputs:
        samples = [batch.samples[i] for i in members]

        def joined(parts: list[Sequence[float] | np.ndarray]) -> Tensor:
            return torch.as_tensor(np.concatenate(parts), dtype=torch.float32, device=self.policy.world.device)

        return TokenInputs(
            advantages=joined([np.full(len(s.response_ids), s.advantage) for s in samples]),
            sampler_logprobs=joined([s.rollout_logprobs for s in samples]),
            is_hot=joined([np.arange(len(s.response_ids)) < bool(self.fire) for s in samples]).bool(),
            old_logprobs=joined([batch.old_logprobs[i] for i in members]) if batch.old_logprobs else None,
            reference_logprobs=joined([batch.reference_logprobs[i] for i in members]) if self.reference else None,
        )

    def _watch_for_divergence(self, norm: float) -> None:
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"the gradient was not finite in {MAX_SKIPPED_IN_A_ROW} updates in a row, none of which was applied; "
                "lower optim.lr, or check the weights of the policy and the reference"
            )

    def _metrics(
        self, samples: Sequence[Sample], batches: list[MiniBatch], sums: list[dict[str, float]], norms: list[float]
    ) -> Metrics:
        total = _add_up(sums)
        trained = [sample for batch in batches for sample in batch.samples]
        tokens = _response_tokens(trained)
        ordinary_tokens = tokens - len(trained) * bool(self.fire)
        unshared_tokens = sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples)
        return {
            "loss": total["loss"] / max(sum(batch.tokens for batch in batches), 1),
            "grad_norm": sum(norms) / len(norms),
            "updates_skipped": sum(not math.isfinite(norm) for norm in norms),
            "entropy": total["entropy"] / tokens if tokens else None,
            "kl": total["kl"] / tokens if tokens and self.reference else None,
            "clipped_share": total["clipped"] / tokens if tokens else None,
            "sampler_mismatch": total["mismatch"] / ordinary_tokens if ordinary_tokens else None,
            "mismatch_outlier_share": total["mismatch_outliers"] / ordinary_tokens if ordinary_tokens else None,
            "samples_skipped_share": 1 - len(trained) / len(samples),
            "tokens_saved_share": 1 - total["computed"] / unshared_tokens,
        }


def _response_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.response_ids) for sample in samples)


def _add_up(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] += value
    return total
