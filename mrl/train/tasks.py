"""A dataset, made ready to be sampled and scored."""

from dataclasses import dataclass, replace

from mrl.config.data import EvalSet, Source
from mrl.config.schema import ScoreConfig
from mrl.data.chat import ChatFormat
from mrl.data.columns import Problems, find_problems
from mrl.data.reader import read_table
from mrl.errors import UserError
from mrl.models.architecture import Architecture
from mrl.models.hub import end_token_ids, load_tokenizer
from mrl.reward.combined import CombinedReward, RewardPool
from mrl.rollout.environment import Stage
from mrl.rollout.settings import sampling_for
from mrl.rollout.sglang.requirements import CONTEXT_MARGIN
from mrl.types import Fire, Prompt, Sampling


@dataclass(frozen=True)
class Task:
    """Prompts, and how their responses are drawn and scored."""

    prompts: list[Prompt]
    dropped: int
    samples: int
    sampling: Sampling
    reward: CombinedReward
    stage: Stage | None = None

    @property
    def summary(self) -> str:
        return f"{len(self.prompts)} prompts"

    def outline(self) -> "Task":
        """What ranks other than the leader need of it."""
        return replace(self, prompts=[], reward=CombinedReward(), stage=None)


def read_problems(config: ScoreConfig, source: Source, pool: RewardPool) -> tuple[Problems, CombinedReward]:
    own = source if isinstance(source, EvalSet) else None
    problems = find_problems(read_table(source), config.data, own)
    reward = pool.combine((own and own.rewards) or config.rewards)
    reward.check(problems, every_source=not source.limit and (own is None or bool(own.rewards)))
    return problems, reward


class TaskBuilder:
    def __init__(self, config: ScoreConfig, models: list[Architecture]) -> None:
        """`models` are all that will read the policy's tokens, the policy first."""
        self.config, self.models = config, models
        tokenizer = load_tokenizer(models[0].path)
        self.chat = ChatFormat(tokenizer, config.data)
        self.end_tokens = end_token_ids(models[0].path, tokenizer)
        if max(config.rollout.stop_token_ids, default=0) >= models[0].vocab:
            raise UserError(f"rollout.stop_token_ids must lie below the model's vocabulary size, {models[0].vocab}")

    def build(self, problems: Problems, reward: CombinedReward, own: EvalSet | None = None) -> Task:
        rollout = self.config.rollout
        fire = rollout.fire and Fire(rollout.fire.temperature, rollout.fire.top_k)
        sampling = sampling_for(rollout, self.end_tokens, **own.drawing if own else {"fire": fire})
        context = min(model.context for model in self.models)
        context -= CONTEXT_MARGIN if rollout.engine == "sglang" else 0
        limit = min(context - sampling.max_new_tokens, self.config.data.max_prompt_tokens or context)
        prompts = self.chat.encode(problems)
        for index, prompt in enumerate(prompts):
            if not prompt.ids or max(prompt.ids) >= self.models[0].vocab:
                raise UserError(
                    f"{problems.table.where(index)}: the prompt has no tokens, or one outside the model's "
                    f"vocabulary of {self.models[0].vocab}; check that the tokenizer belongs to the model"
                )
        fitting = [index for index, prompt in enumerate(prompts) if len(prompt.ids) <= limit]
        if not (kept := [prompts[index] for index in fitting]):
            raise UserError(
                f"every prompt of {problems.table.origin} is too long: the shortest has "
                f"{min(len(prompt.ids) for prompt in prompts)} tokens and the limit is {max(limit, 0)}. Raise "
                f"data.max_prompt_tokens, or lower max_new_tokens to fit the model's context of {context}"
            )
        for model in self.models:
            model.check_length(max(len(prompt.ids) for prompt in kept) + sampling.max_new_tokens)
        reward.check_fit(problems.select(fitting), sampling.max_new_tokens)
        samples = own.samples if own else rollout.group_size
        environment = rollout.environment
        window = min(model.sliding_window or context for model in self.models) - sampling.max_new_tokens
        stage = Stage(environment, self.chat, min(limit, window), sampling.max_new_tokens) if environment else None
        return Task(kept, len(prompts) - len(kept), samples, sampling, reward, stage)
