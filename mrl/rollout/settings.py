"""How a config says that tokens are drawn."""

from typing import Any

from mrl.config.rollout import Rollout
from mrl.types import Sampling


def sampling_for(rollout: Rollout, end_tokens: frozenset[int], **changes: Any) -> Sampling:
    """A change of None is none. FIRE is off unless it is among them."""
    values = rollout.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p"})
    values |= {key: value for key, value in changes.items() if value is not None}
    values["top_k"] = values["top_k"] or None
    return Sampling(
        **values,
        stop_token_ids=end_tokens.union(rollout.stop_token_ids),
        stop_strings=tuple(rollout.stop_strings),
    )
