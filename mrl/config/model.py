"""The sections that any model has, whatever its role."""

import math
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from mrl.config.section import Section, Text

Precision = Literal["auto", "fp32", "bf16", "fp8"]
Fp8Recipe = Literal["delayed", "tensorwise", "blockwise"]


class Parallel(Section):
    tp: PositiveInt = 1
    """Tensor parallel ranks. Must divide the attention heads, and divide or be a multiple of the key-value heads."""
    pp: PositiveInt = 1
    """Pipeline stages. They need not divide the layers. The remaining ranks are data parallel."""
    vpp: PositiveInt = 1
    """Virtual stages on each pipeline stage, which shrink the pipeline's idle time. Must divide the layers."""
    cp: PositiveInt = 1
    """Ranks that split each micro-batch's tokens, for sequences too long for one. They are taken from the data parallel
    ranks, and generate as replicas of their own."""
    ep: PositiveInt = 1
    """Ranks over which a layer's experts are spread. They are the same ranks as TP, CP and DP, so it must divide those
    of a stage, and the experts."""
    sequence_parallel: bool = True
    """Under TP, also split activations by token."""

    @property
    def ranks(self) -> int:
        """The fewest that it runs on. Experts are spread over the same ranks as TP, CP and DP."""
        return self.pp * math.lcm(self.tp * self.cp, self.ep)

    def describe(self) -> str:
        return ", ".join(
            f"{name}={size}" for name, size in self.model_dump(exclude={"sequence_parallel"}).items() if size > 1
        )

    @model_validator(mode="after")
    def refuse_options_without_effect(self) -> Self:
        if self.pp == 1:
            self.refuse_changed(["vpp"], "without pipeline stages (pp)")
        return self


class ModelOptions(Section):
    path: Text | None = None
    """A folder or a Hub name. Training needs it."""
    precision: Precision = "auto"
    """`auto` is bf16 on a GPU or a CPU with AVX-512 BF16, else fp32. Master weights, gradients and Adam are always
    fp32. `fp8` needs Transformer Engine and an Ada or newer GPU."""
    fp8_recipe: Fp8Recipe = "tensorwise"
    """How FP8 scales are chosen."""
    micro_batch_tokens: PositiveInt | None = None
    """The token budget of a micro-batch on one rank; lower it to save memory. Times `parallel.cp`, it must hold one
    whole sequence. By default 8,192 on a GPU and 896 on a CPU, or twice the longest prompt if that is more, and a
    longer sequence gets a micro-batch to itself."""
    recompute: bool = False
    """Recompute each layer in the backward pass in place of keeping its activations."""

    @model_validator(mode="after")
    def refuse_a_recipe_without_fp8(self) -> Self:
        if self.precision != "fp8":
            self.refuse_changed(["fp8_recipe"], "unless precision is fp8 (a reward has both keys too)")
        return self


class Model(ModelOptions):
    path: Text


class Embedded(Section):
    max_rows: PositiveInt = 256
    """Responses that a replica decodes at once."""
    cache_gib: PositiveFloat = 4.0
    """The most KV cache on a rank. Fewer rows run if it is too small for `max_rows`. It is freed when a generation
    ends."""
    cuda_graphs: bool = True
    """On a GPU, replays each decoding step from a CUDA graph. With false, the same kernels are launched one by one."""
