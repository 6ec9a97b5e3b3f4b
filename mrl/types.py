"""The records that cross packages."""

from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]
Messages = list[dict[str, Any]]
FinishReason = Literal["stop", "length"]
Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    ids: list[int]
    answer: Any
    row: Row


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy; top_k None and top_p 1 keep every token."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    fire: "Fire | None" = None

    @property
    def logprob_temperature(self) -> float:
        """Sampler and trainer both take log-probs at this temperature, over the whole vocabulary."""
        return self.temperature or 1.0


@dataclass(frozen=True)
class Fire:
    """The hot distribution of a response's first token: softmax(top-k logits / temperature)."""

    temperature: float
    top_k: int


@dataclass(frozen=True)
class Request:
    """One prompt, and a seed for each of its responses."""

    prompt_ids: list[int]
    seeds: list[int]


@dataclass
class Completion:
    """Sampled tokens, the one that stopped it included, each with its log-prob and the version of the weights."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass
class Sample:
    """A response to a prompt. Samples of one group share that prompt."""

    prompt: str | Messages
    response: str
    answer: Any
    row: Row
    group: int
    prompt_ids: list[int]
    response_ids: list[int]
    rollout_logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    # None where a scorer failed: the sample is then left out of the baseline and the loss.
    reward: float | None = None
    reward_parts: dict[str, float | None] = field(default_factory=dict)
    advantage: float | None = None
