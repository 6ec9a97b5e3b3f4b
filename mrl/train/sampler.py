"""From prompts to scored samples."""

import hashlib
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

from mrl.errors import UserError
from mrl.parallel.world import World
from mrl.rollout.engine import Engine
from mrl.train.preflight import Task
from mrl.train.stopwatch import Stopwatch
from mrl.types import Completion, Metrics, Prompt, Request, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_UNSCORED_SHARE = 0.5


def response_seed(*identity: int | str) -> int:
    """A response's seed follows from its place in the run, and not from the rank or batch that it lands in."""
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8]) >> 1


class Sampler:
    def __init__(self, world: World, engine: Engine, tokenizer: "PreTrainedTokenizerBase", seed: int) -> None:
        self.world, self.engine, self.tokenizer, self.seed = world, engine, tokenizer, seed

    def sample(
        self, task: Task, prompts: Callable[[], Sequence[Prompt]], label: int | str, watch: Stopwatch
    ) -> tuple[list[Sample], Metrics]:
        """Collective. Only the leader's task holds prompts and rewards, and only the leader calls `prompts`."""
        with watch("generate"):
            batch = self.world.from_leader(prompts)
            requests = [
                Request(prompt.ids, [response_seed(self.seed, label, group, i) for i in range(task.samples)])
                for group, prompt in enumerate(batch)
            ]
            samples = [
                self._as_sample(batch[group], group, completion)
                for group, completions in enumerate(self.engine.generate(requests, task.sampling))
                for completion in completions
            ]
        with watch("reward"):
            scores = self.world.from_leader(lambda: task.reward.score(samples))
            scores.assign(samples)
        if scores.totals.count(None) > MAX_UNSCORED_SHARE * len(samples):
            worst = max(scores.parts, key=lambda name: scores.parts[name].count(None))
            raise UserError(
                f"the reward '{worst}' gave no finite number for {scores.parts[worst].count(None)} of {len(samples)} "
                "samples; make it return one, the lowest for a bad answer"
            )
        return samples, _describe(samples) | {f"reward/{name}": count for name, count in scores.incidents.items()}

    def _as_sample(self, prompt: Prompt, group: int, completion: Completion) -> Sample:
        return Sample(
            prompt=prompt.content,
            response=str(
                self.tokenizer.decode(
                    completion.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
            ),
            answer=prompt.answer,
            row=prompt.row,
            group=group,
            prompt_ids=prompt.ids,
            response_ids=completion.token_ids,
            rollout_logprobs=completion.logprobs,
            versions=completion.versions,
            finish_reason=completion.finish_reason,
        )


def _describe(samples: Sequence[Sample]) -> Metrics:
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    lengths = [len(sample.response_ids) for sample in samples]
    parts = {
        f"reward/{name}": fmean(score for sample in samples if (score := sample.reward_parts[name]) is not None)
        for name in samples[0].reward_parts
    }
    return {
        "reward_mean": fmean(rewards),
        "reward_std": pstdev(rewards),
        **parts,
        "prompt_length_mean": fmean(len(sample.prompt_ids) for sample in samples),
        "response_length_mean": fmean(lengths),
        "response_length_max": max(lengths),
        "truncated_share": fmean(sample.finish_reason == "length" for sample in samples),
    }
