"""The embedded engine's keys and values: a prompt's once for its group, and each response's in a row of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mrl.models.attention import Attend
from mrl.models.packing import Pack
from mrl.models.sharded import ShardedModel
from mrl_kernels.matmul import operand


@dataclass(frozen=True)
class CacheShape:
    slots: int
    prompt_tokens: int
    rows: int
    response_tokens: int


def bytes_per_token(model: ShardedModel) -> int:
    """On the fullest stage, so that all ranks size their caches alike."""
    arch = model.arch
    layers = max(arch.stage_layers(model.groups.pp.size()))
    return layers * 2 * _local_kv_heads(model) * arch.head_dim * model.dtype.itemsize


def _local_kv_heads(model: ShardedModel) -> int:
    return max(1, model.arch.kv_heads // model.groups.tp.size())


class KVCache:
    def __init__(self, model: ShardedModel, shape: CacheShape) -> None:
        self.device = model.world.device

        def allocate(count: int, tokens: int) -> Tensor:
            size = (len(model.gpt.decoder.layers), 2, count, _local_kv_heads(model), tokens, model.arch.head_dim)
            return torch.zeros(size, dtype=model.dtype, device=self.device)

        self.prompts = allocate(shape.slots, shape.prompt_tokens)
        self.responses = allocate(shape.rows, shape.response_tokens)
        self.prompt_lengths = [0] * shape.slots

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def prefill(self, packed: Pack, slots: Sequence[int]) -> Attend:
        """Attention over a pack of prompts that also stores each in its slot."""
        lengths = packed.attention.lengths[: len(slots)]
        for slot, length in zip(slots, lengths, strict=True):
            self.prompt_lengths[slot] = length
        real = sum(lengths)
        homes, places = self._tensor(slots).repeat_interleave(self._tensor(lengths)), packed.positions[:real]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            for store, new in zip(self.prompts[layer], (keys, values), strict=True):
                store[homes, :, places] = new[:real]
            return packed.attention(layer, queries, keys, values)

        return attend

    def move_row(self, source: int, target: int, tokens: int) -> None:
        self.responses[:, :, target, :, :tokens] = self.responses[:, :, source, :, :tokens]

    def decode(self, slots: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Attention for one new token in each of the first rows, which then hold `lengths` tokens.

        Queries are regrouped by prompt, so a prompt's keys and values are read once for all of its rows.
        """
        rows, slot_count, own_tokens = len(slots), max(slots) + 1, max(lengths)
        prompt_tokens = max(self.prompt_lengths[slot] for slot in slots)
        siblings: Counter[int] = Counter()
        seats = []
        for slot in slots:
            seats.append(siblings[slot])
            siblings[slot] += 1
        width = max(seats) + 1
        row_slot, row_seat, row_length = map(self._tensor, (slots, seats, lengths))
        row_index, newest = torch.arange(rows, device=self.device), row_length - 1
        prompt_length = self._tensor(self.prompt_lengths)[row_slot]
        unseen = torch.cat([_past(prompt_length, prompt_tokens), _past(row_length, own_tokens)], 1)[:, None, None]

        def times_prompt(by_row: Tensor, by_slot: Tensor) -> Tensor:
            _, kv_heads, share, inner = by_row.shape
            grouped = by_row.new_zeros(slot_count, kv_heads, width, share, inner)
            grouped[row_slot, :, row_seat] = by_row
            return (grouped.flatten(2, 3) @ by_slot).unflatten(2, (width, share))[row_slot, :, row_seat]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            own = self.responses[layer]
            own[0][row_index, :, newest], own[1][row_index, :, newest] = keys[:rows], values[:rows]
            own_keys, own_values = operand(own[:, :rows, :, :own_tokens])
            prompt_keys, prompt_values = operand(self.prompts[layer, :, :slot_count, :, :prompt_tokens])
            scaled = operand(queries[:rows]).unflatten(1, (keys.shape[1], -1)) * queries.shape[2] ** -0.5
            scores = torch.cat([times_prompt(scaled, prompt_keys.mT), scaled @ own_keys.mT], -1)
            on_prompt, on_own = (
                scores.masked_fill_(unseen, -torch.inf).softmax(-1).split([prompt_tokens, own_tokens], -1)
            )
            output = times_prompt(on_prompt, prompt_values).add_(on_own @ own_values).flatten(1, 2).to(queries.dtype)
            return output if rows == len(queries) else F.pad(output, (0, 0, 0, 0, 0, len(queries) - rows))

        return attend


def _past(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=lengths.device) >= lengths[:, None]
