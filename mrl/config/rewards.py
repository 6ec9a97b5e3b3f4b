"""A `rewards:` list, its rule entries, and where those run."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import regex
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from mrl.config.code import CodeReward
from mrl.config.model import Parallel
from mrl.config.model_rewards import GenRMReward, ModelReward, PRMReward, RemoteReward, ScalarReward
from mrl.config.reward_entry import Name, RewardEntry
from mrl.config.section import CodeName, Section, Text

NonPositive = Annotated[float, Field(le=0)]


class MathReward(RewardEntry):
    type: Literal["math"]
    timeout_seconds: PositiveFloat = 5.0
    """A check that takes longer is killed."""


class PythonReward(RewardEntry):
    type: Literal["python"]
    function: CodeName
    """`file.py:name` or `package.module:name`."""
    per_step: bool = False
    """It returns a number for each of `sample.steps`. The response's score is their mean."""
    on_workers: bool = False
    """Run it on the workers, for a function that is slow or that an answer can hang. Each process has its own
    globals."""
    timeout_seconds: PositiveFloat = 60.0
    """On workers, the limit of a call."""
    lowest: float = 0.0
    """On workers, the score of a call that passes the limit or keeps killing its process."""

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]

    @property
    def gives_steps(self) -> bool:
        return self.per_step

    @model_validator(mode="after")
    def refuse_options_without_effect(self) -> Self:
        if not self.on_workers:
            self.refuse_changed(("timeout_seconds", "lowest"), "without on_workers: true")
        return self


class EnvironmentReward(RewardEntry):
    type: Literal["environment"]

    @property
    def gives_steps(self) -> bool:
        return True


class CosineReward(RewardEntry):
    type: Literal["cosine"]
    preset: Literal["swift", "paper"] = "swift"
    """Whose values are the defaults."""
    max_length: PositiveInt | None = None
    """By default `rollout.max_new_tokens`."""
    correct: tuple[float, float] | None = None
    """A correct answer's score at no tokens, and at `max_length`."""
    wrong: tuple[float, float] | None = None
    """The same for a wrong one."""
    accuracy: Name | None = None
    """The entry that says what is correct. By default the first `math` or `code` entry that covers the row."""


class RepetitionReward(RewardEntry):
    type: Literal["repetition"]
    preset: Literal["swift", "paper"] = "swift"
    """Whose formula and defaults."""
    n_grams: PositiveInt | None = None
    """The length of an n-gram."""
    penalty: NonPositive | None = None
    """The formula's factor."""


class OverlongReward(RewardEntry):
    type: Literal["overlong"]
    max_length: PositiveInt | None = None
    """Where the penalty reaches -1. By default `rollout.max_new_tokens`."""
    buffer: PositiveInt | None = None
    """How many tokens earlier it begins. By default a fifth of `max_length`."""


def _compiles(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"invalid regular expression ({error})") from None
    return pattern


class FormatReward(RewardEntry):
    type: Literal["format"]
    pattern: Annotated[Text, AfterValidator(_compiles)]
    """A regular expression."""


AnyReward = Annotated[
    MathReward
    | CodeReward
    | PythonReward
    | EnvironmentReward
    | CosineReward
    | RepetitionReward
    | OverlongReward
    | FormatReward
    | GenRMReward
    | ScalarReward
    | PRMReward
    | RemoteReward,
    Field(discriminator="type"),
]
Rewards = Annotated[list[AnyReward], Field(min_length=1)]


def deciding(entries: Rewards) -> Rewards:
    """A response passes by the first entry that covers its row, so those that are never first need not load."""
    last = next((index for index, entry in enumerate(entries) if not entry.source), len(entries))
    return entries if any(entry.type == "cosine" for entry in entries[: last + 1]) else entries[: last + 1]


def hosted_rewards(lists: Mapping[str, Rewards]) -> dict[str, ModelReward]:
    """The rewards whose model runs inside the job, by their key in the config."""
    return {
        f"{key}.{index}": entry
        for key, entries in lists.items()
        for index, entry in enumerate(entries)
        if isinstance(entry, ModelReward) and not getattr(entry, "url", None)
    }


def reward_layouts(lists: Mapping[str, Rewards]) -> dict[str, Parallel]:
    return {f"{key}.parallel": entry.parallel for key, entry in hosted_rewards(lists).items()}


class RewardWorkers(Section):
    count: PositiveInt | None = None
    """By default a process per core of the first rank's machine, up to 32; on Ray, a task per CPU."""
    ray_address: Text | None = None
    """Run them on this Ray cluster. Needs the `ray` extra, and on each node mrl, any reward file and the sandbox."""
