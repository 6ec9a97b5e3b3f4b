"""The parts of a Megatron layer that mrl replaces through its spec."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mrl.models.attention import Attend


class Rotary:
    """Rotary embedding at arbitrary positions, worked out once for all layers."""

    def __init__(self, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        angles = positions[:, None, None].float() * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self.cos, self.signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.addcmul(heads * self.cos, torch.cat([second, first], -1), self.signed_sin)


@dataclass
class AttentionInputs(PackedSeqParams):
    """Megatron hands this untouched to every layer's core attention, recomputation included."""

    rotary: Rotary | None = None
    attend: Attend | None = None
    first_layer: int = 0


class CoreAttention(torch.nn.Module):
    """Leaves the pattern to the caller, so that packs and a KV cache run through the same layers."""

    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: None, packed_seq_params: AttentionInputs, **_: Any
    ) -> Tensor:
        rotary, attend = packed_seq_params.rotary, packed_seq_params.attend
        assert rotary and attend
        layer = self.layer - packed_seq_params.first_layer
        output = attend(layer, rotary(queries.squeeze(1)), rotary(keys.squeeze(1)), values.squeeze(1))
        return output.reshape(len(output), 1, -1)


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's local norm refuses sequence parallelism, which needs only this mark on the weight."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(
            hidden_size, eps, device=None if config.use_cpu_initialization else "cuda", dtype=config.params_dtype
        )
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
