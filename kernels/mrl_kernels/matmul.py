"""Matrix products that accumulate in at least float32, in the form that is fastest on each device."""

from functools import cache

import torch
from torch import Tensor

# Up to here a CPU BLAS spends longer repacking the weight than multiplying by it.
FEW_ROWS = 96


@cache
def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def operand(tensor: Tensor) -> Tensor:
    """Widens a half-precision tensor on a CPU that would emulate its products, up to 100 times slower."""
    native = tensor.dtype == torch.float32 or tensor.is_cuda or (tensor.dtype == torch.bfloat16 and cpu_has_bf16())
    return tensor if native else tensor.to(wide_dtype(tensor))


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    inputs, weight = operand(inputs), operand(weight)
    if inputs.is_cpu and inputs.dtype == torch.float32 and len(inputs) <= FEW_ROWS:
        return torch.mm(weight, inputs.T).T
    return torch.mm(inputs, weight.T)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs[N,H] @ weight[V,H].T, in their own dtype and not always contiguous."""
    product = _product(inputs, weight)
    return product if product.dtype == inputs.dtype else product.to(inputs.dtype)


def wide_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """The same product, contiguous and in at least float32."""
    dtype = wide_dtype(inputs)
    if inputs.is_cuda and inputs.dtype != dtype:
        return torch.mm(inputs, weight.T, out_dtype=dtype)
    return _product(inputs, weight).to(dtype).contiguous()


def wide_bmm(left: Tensor, right: Tensor) -> Tensor:
    """left[A,B,N,K] @ right[A,B,K,M], in float32."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32).unflatten(0, left.shape[:2])
    return left.float() @ right.float()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where total may be wider than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right
