"""Builds the reward that an entry names. Each kind that needs a model, a sandbox or HTTP is imported only then."""

from mrl.config.rewards import AnyReward
from mrl.reward.base import Reward
from mrl.reward.environment import EnvironmentRewards
from mrl.reward.math import Math
from mrl.reward.python import Python
from mrl.reward.resources import Resources
from mrl.reward.shaping import Cosine, Format, Overlong, Repetition


def build_reward(entry: AnyReward, resources: Resources) -> Reward:
    max_new_tokens = resources.config.rollout.max_new_tokens
    match entry.type:
        case "math":
            return Math(entry, resources.workers)
        case "code":
            from mrl.reward.code.reward import Code

            return Code(entry, resources.workers)
        case "python":
            return Python(entry, resources.workers, resources.config.data.source_key)
        case "environment":
            return EnvironmentRewards()
        case "cosine":
            return Cosine(entry, max_new_tokens)
        case "overlong":
            return Overlong(entry, max_new_tokens)
        case "repetition":
            return Repetition(entry)
        case "format":
            return Format(entry)
        case "genrm":
            from mrl.reward.genrm.reward import GenRM

            return GenRM(entry, resources)
        case "reward_model":
            from mrl.reward.reward_model import RewardModel

            return RewardModel(entry, resources)
        case "prm":
            from mrl.reward.prm import PRM

            return PRM(entry, resources)
        case "remote":
            from mrl.reward.remote import Remote

            return Remote(entry, resources)
