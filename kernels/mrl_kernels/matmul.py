"""Matrix products that accumulate in at least float32, in the form that is fastest on each device."""

from functools import cache

import torch
from torch import Tensor

# Up to here a CPU BLAS spends longer repacking the weight than multiplying by it.
FEW_ROWS = 96
# Of a half-precision product that a CPU adds to a wider total while it is still in cache.
PIECE_ELEMENTS = 2**20


@cache
def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def operand(tensor: Tensor) -> Tensor:
    """Widens a half-precision tensor on a CPU that would emulate its products, up to 100 times slower."""
    native = tensor.dtype == torch.float32 or not tensor.is_cpu or (tensor.dtype == torch.bfloat16 and cpu_has_bf16())
    return tensor if native else tensor.to(wide_dtype(tensor))


def _has_few_rows(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and len(inputs) <= FEW_ROWS


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    inputs, weight = operand(inputs), operand(weight)
    if _has_few_rows(inputs):
        return torch.mm(weight, inputs.T).T
    return torch.mm(inputs, weight.T)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs[N,H] @ weight[V,H].T, in their own dtype and not always contiguous."""
    product = _product(inputs, weight)
    return product if product.dtype == inputs.dtype else product.to(inputs.dtype)


def wide_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """The same product, contiguous and in at least float32."""
    dtype = wide_dtype(inputs)
    if not inputs.is_cpu and inputs.dtype != dtype:
        return torch.mm(inputs, weight.T, out_dtype=dtype)
    return _product(inputs, weight).to(dtype).contiguous()


def wide_bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """scale x left[B,N,H] @ right[B,H,K], in at least float32."""
    dtype, backend = wide_dtype(left), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    # Widened bf16 loses nothing by this setting, which selects oneDNN: on AMD's CPUs it is 2.5 times as fast as MKL.
    earlier = backend.fp32_precision
    backend.fp32_precision = "bf16" if left.dtype == torch.bfloat16 else earlier
    try:
        return torch.baddbmm(left.new_empty((), dtype=dtype), left.to(dtype), right.to(dtype), beta=0, alpha=scale)
    finally:
        backend.fp32_precision = earlier


def linear_into(out: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """The same product, in `out`, which has the inputs' dtype or the wide one."""
    if not inputs.is_cpu and inputs.dtype != wide_dtype(inputs):
        if out.dtype == inputs.dtype:  # asked for that dtype, cuBLAS may add up partial sums in it
            return out.copy_(wide_linear(inputs, weight))
        return torch.mm(inputs, weight.T, out_dtype=out.dtype, out=out)
    if out.dtype != inputs.dtype or _has_few_rows(inputs):
        return out.copy_(_product(inputs, weight))
    return torch.mm(inputs, weight.T, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where total may be wider than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif not total.is_cpu:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        rows = max(1, PIECE_ELEMENTS // total.shape[1])
        for piece, factor in zip(total.split(rows), left.split(rows), strict=True):
            piece += factor @ right
