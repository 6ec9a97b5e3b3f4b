"""The order in which prompts are trained."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mrl.config.schema import Config
from mrl.types import Prompt


@dataclass(frozen=True)
class Cursor:
    """How far a run has come. With the seed, it is all the state that the stream has."""

    step: int = 0
    prompts: int = 0


class PromptStream:
    """Epoch after epoch of the prompts, each in an order of its own. A batch may span two epochs."""

    def __init__(self, prompts: list[Prompt], config: Config, start: Cursor) -> None:
        run = config.run
        self.prompts, self.batch_size, self.start = prompts, config.rollout.prompts_per_step, start
        self.seed = run.seed if config.data.shuffle else None
        limits = []
        if run.steps:
            limits.append(start.prompts + (run.steps - start.step) * self.batch_size)
        if run.epochs or not run.steps:
            limits.append((run.epochs or 1) * len(prompts))
        self.end = min(limits)
        self.last_step = start.step + -(-(self.end - start.prompts) // self.batch_size)

    def after(self, step: int) -> Cursor:
        return Cursor(step, min(self.start.prompts + (step - self.start.step) * self.batch_size, self.end))

    def batch(self, step: int) -> list[Prompt]:
        count = len(self.prompts)
        positions = range(self.after(step - 1).prompts, self.after(step).prompts)
        return [self.prompts[_order(count, self.seed, position // count)[position % count]] for position in positions]


@lru_cache(maxsize=2)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng([seed, epoch]).permutation(count)
