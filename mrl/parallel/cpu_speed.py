"""CPU counterparts of the fused CUDA routines that Megatron calls."""

import ctypes
import inspect
import os
import platform
import warnings
from functools import cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from megatron.core.fusions import fused_bias_swiglu, fused_embedding_wgrad
from megatron.core.tensor_parallel import layers
from torch import Tensor

from mrl_kernels.matmul import add_product, cpu_has_bf16, linear, operand

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def _linear_forward(inputs: Tensor, weight: Tensor, bias: Tensor | None, output_dtype: None) -> Tensor:
    outputs = linear(inputs.flatten(0, -2), weight).contiguous()
    return (outputs if bias is None else outputs.add_(bias)).unflatten(0, inputs.shape[:-1]).detach()


def _add_weight_gradient(inputs: Tensor, d_outputs: Tensor, main_grad: Tensor) -> None:
    add_product(main_grad, operand(d_outputs).T, operand(inputs))


def _add_embedding_gradient(ids: Tensor, d_outputs: Tensor, main_grad: Tensor) -> None:
    """To the rows that were used, where Megatron would make a gradient of the whole table for each micro-batch."""
    main_grad.index_add_(0, ids.flatten(), d_outputs.flatten(0, -2).to(main_grad.dtype))


def _swiglu(packed: Tensor) -> Tensor:
    gate, up = packed.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _swiglu_backward(d_outputs: Tensor, packed: Tensor) -> Tensor:
    gate, up = packed.chunk(2, -1)
    d_packed = torch.empty_like(packed)
    d_gate, d_up = d_packed.chunk(2, -1)
    torch.ops.aten.silu_backward.grad_input(torch.mul(d_outputs, up, out=d_gate), gate, grad_input=d_gate)
    torch.ops.aten.silu.out(gate, out=d_up).mul_(d_outputs)
    return d_packed


def _keep_freed_memory() -> None:
    """glibc hands each freed activation back to the kernel, which must then fault and zero it again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def speed_up_megatron() -> None:
    _keep_freed_memory()
    # oneDNN keeps the code and scratch memory of 1,024 shapes of product, most of which a run never meets again.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    layers._linear_forward = _linear_forward
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    layers._grad_accum_fusion_available = True
    fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda *_: True
    fused_embedding_wgrad.accumulate_embedding_wgrad = _add_embedding_gradient
    # Megatron compiles these, which takes a C++ compiler and longer than it saves.
    fused_bias_swiglu.swiglu, fused_bias_swiglu.swiglu_back = _swiglu, _swiglu_backward
    for name in ("weighted_swiglu", "weighted_swiglu_back"):
        setattr(fused_bias_swiglu, name, inspect.unwrap(getattr(fused_bias_swiglu, name)))


@cache
def widen_bf16_products() -> torch.library.Library | None:
    """Without bf16 instructions, PyTorch's own product makes a backward pass 100 times slower than in float32."""
    if cpu_has_bf16():
        return None

    def mm(left: Tensor, right: Tensor) -> Tensor:
        wide = operand(left)
        return torch.mm(wide, operand(right), out=wide.new_empty(0)).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        library.impl("mm", mm, "CPU")
    return library  # the cache keeps the override alive
