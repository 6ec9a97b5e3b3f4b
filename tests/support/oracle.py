"""GRPO as it is defined: one Hugging Face process, one whole sequence at a time."""

import random
import statistics

import torch

from mrl.types import Sample
from tests.support.tiny import EOS

# (prompt length, response lengths, rewards): ragged, with one-token responses, a constant group and a lone sample.
GROUPS = [
    (9, [3, 1, 7, 12], [0.0, 1.0, 0.5, 0.2]),
    (21, [2, 6, 8], [1.0, 0.0, 0.0]),
    (5, [4, 9, 2], [0.35, 0.35, 0.35]),
    (1, [30, 1], [0.3, -1.0]),
    (7, [5], [1.0]),
    (14, [1, 1, 3], [0.0, 1.0, 2.0]),
]


def make_samples(groups=GROUPS, vocab=101):
    """Every response ends in the token that is also the padding, so masking by id would show."""
    rng = random.Random(0)
    samples = []
    for group, (prompt_length, lengths, rewards) in enumerate(groups):
        prompt = [rng.randrange(vocab) for _ in range(prompt_length)]
        for length, reward in zip(lengths, rewards, strict=True):
            response = [rng.randrange(vocab) for _ in range(length - 1)] + [EOS]
            logprobs = [-rng.uniform(2, 7) for _ in response]
            samples.append(Sample("", "", None, {}, group, prompt, response, logprobs, reward=reward))
    return samples


def distributions(model, prompt, response, temperature):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(model, prompt, response, temperature=1.0):
    return distributions(model, prompt, response, temperature)[range(len(response)), response]


def advantage(sample, samples):
    rewards = [other.reward for other in samples if other.group == sample.group]
    if len(set(rewards)) == 1:
        return 0.0
    return (sample.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)


def truncated(ratios):
    """The default weights, from each token's trainer / sampler ratio."""
    return ratios.clamp(max=2)


def grpo_loss(model, samples, temperature=1.0, reference=None, kl_coef=0.0, entropy_coef=0.0, old=None, weigh=None):
    total = 0
    for sample in samples:
        sequence = sample.prompt_ids, sample.response_ids, temperature
        new = logprobs(model, *sequence)
        before = logprobs(old or model, *sequence).detach()
        ratio = (new - before).exp()
        gain = advantage(sample, samples)
        losses = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
        if weigh:
            losses = losses * weigh((before - torch.tensor(sample.rollout_logprobs)).exp())
        if kl_coef:
            gap = logprobs(reference, *sequence).detach() - new
            losses = losses + kl_coef * (gap.exp() - gap - 1)
        if entropy_coef:
            every = distributions(model, *sequence)
            losses = losses + entropy_coef * (every.exp() * every).sum(-1)
        total = total + losses.sum()
    return total / sum(len(sample.response_ids) for sample in samples)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
