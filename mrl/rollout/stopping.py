"""Decides when a response has ended."""

from typing import TYPE_CHECKING

from mrl.types import FinishReason, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def finish_reason(
    token_ids: list[int], sampling: Sampling, tokenizer: "PreTrainedTokenizerBase"
) -> FinishReason | None:
    """Looks at the newest token. The one that completes a stop string stays in the response."""
    if token_ids[-1] in sampling.stop_token_ids:
        return "stop"
    if sampling.stop_strings:
        # A token holds at least a byte; one more keeps a leading space that decoding would strip.
        window = max(len(stop.encode()) for stop in sampling.stop_strings) + 1
        tail = tokenizer.decode(token_ids[-window:], clean_up_tokenization_spaces=False)
        if any(stop in tail for stop in sampling.stop_strings):
            return "stop"
    return "length" if len(token_ids) >= sampling.max_new_tokens else None
