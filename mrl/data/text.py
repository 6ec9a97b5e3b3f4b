"""Between plain text and token ids."""

from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A tokenizer holds offsets and strings for all that it is given at once, twenty times the size of the ids.
ENCODE_BATCH = 1024


def encode_all(tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str], **options: Any) -> list[list[int]]:
    batches = (tokenizer(list(part), return_attention_mask=False, **options) for part in batched(texts, ENCODE_BATCH))
    return [ids for batch in batches for ids in batch["input_ids"]]


def decode(tokenizer: "PreTrainedTokenizerBase", ids: Sequence[int], *, specials: bool = False) -> str:
    """Exactly as it was written: transformers would tidy the spaces."""
    return str(tokenizer.decode(list(ids), skip_special_tokens=not specials, clean_up_tokenization_spaces=False))


class Continuations:
    """SentencePiece drops the space that a text starts with, so a continuation is decoded after a letter."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer, self.lead = tokenizer, tokenizer.encode("a", add_special_tokens=False)

    def decode(self, ids: Sequence[int], *, specials: bool = False) -> str:
        return decode(self.tokenizer, [*self.lead, *ids], specials=specials).partition("a")[2]
