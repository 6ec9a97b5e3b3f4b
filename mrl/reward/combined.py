"""A `rewards:` list: the weighted sum of its entries."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mrl.config.rewards import AnyReward, MathReward
from mrl.data.columns import Problems
from mrl.reward.base import Reward
from mrl.reward.math import Math
from mrl.reward.python import Python
from mrl.types import Sample


@dataclass(frozen=True)
class Scores:
    totals: list[float | None]
    parts: dict[str, list[float | None]]  # unweighted
    incidents: dict[str, int]

    def assign(self, samples: Sequence[Sample]) -> None:
        for index, sample in enumerate(samples):
            sample.reward = self.totals[index]
            sample.reward_parts = {name: scores[index] for name, scores in self.parts.items()}


def needs_answer(entries: Sequence[AnyReward]) -> bool:
    return any(isinstance(entry, MathReward) for entry in entries)


def _build(entry: AnyReward) -> Reward:
    return Math(entry) if isinstance(entry, MathReward) else Python(entry)


class RewardPool:
    """Builds each distinct entry once, however many lists hold it."""

    def __init__(self) -> None:
        self.built: dict[AnyReward, Reward] = {}

    def combine(self, entries: Sequence[AnyReward]) -> "CombinedReward":
        seen: Counter[str] = Counter()
        parts = {}
        for entry in entries:
            seen[entry.label] += 1
            if entry not in self.built:
                self.built[entry] = _build(entry)
            name = entry.label if seen[entry.label] == 1 else f"{entry.label}.{seen[entry.label]}"
            parts[name] = (entry.weight, self.built[entry])
        return CombinedReward(parts)

    def close(self) -> None:
        for reward in self.built.values():
            reward.close()


@dataclass(frozen=True)
class CombinedReward:
    parts: dict[str, tuple[float, Reward]]

    def check(self, problems: Problems) -> None:
        for _, reward in self.parts.values():
            reward.check(problems)

    def score(self, samples: Sequence[Sample]) -> Scores:
        totals: list[float | None] = [0.0] * len(samples)
        parts = {}
        incidents: dict[str, int] = {}
        for name, (weight, reward) in self.parts.items():
            parts[name] = scores = reward.score(samples)
            totals = [None if t is None or s is None else t + weight * s for t, s in zip(totals, scores, strict=True)]
            reward.incidents["failures"] = scores.count(None)
            incidents |= {f"{name}/{kind}": count for kind, count in reward.incidents.items()}
            reward.incidents.clear()
        return Scores(totals, parts, incidents)
