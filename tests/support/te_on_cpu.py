"""Runs Transformer Engine's own Python, and Megatron's wrappers of it, on CPU ranks that pass for H100s.

Import it before Megatron. Only the kernels are stand-ins, so this checks the calls, the state that they keep and their
collectives, and says nothing about CUDA.
"""

import enum
import os
import sys
import zlib
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from tests.support import te_kernels

os.environ |= {"NVTE_PROJECT_BUILDING": "1", "NVTE_TORCH_COMPILE": "0", "NVTE_MASKED_SOFTMAX_FUSION": "0"}
os.environ["TORCHDYNAMO_DISABLE"] = "1"
TYPES = "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3"
ENUMS = {
    "DType": TYPES,
    "FP8FwdTensors": [f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")],
    "FP8BwdTensors": [f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")],
    "NVTE_Fused_Attn_Backend": "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8",
}
H100 = {
    "is_available": lambda: True,
    "current_device": lambda: 0,
    "get_device_capability": lambda *_: (9, 0),
    "get_device_properties": lambda *_: SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="H100"),
    "is_current_stream_capturing": lambda: False,
    "synchronize": lambda *_: None,
}


class Absent(type):
    """Stands for a compiled name, which may be imported and not used."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return zlib.crc32(name.encode())  # such as the value of an enum

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"no stand-in for {cls.__name__}")


def module(name, **members):
    def absent(member):
        if member.startswith("__"):
            raise AttributeError(member)
        return Absent(member, (), {})

    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members, __getattr__=absent)


def stand_in(real, **replacements):
    copy = ModuleType(real.__name__)
    vars(copy).update(vars(real), **replacements, __getattr__=lambda name: getattr(real, name))
    return copy


def on_cpu(factory):
    return lambda *arguments, **options: factory(*arguments, **options | {"device": "cpu"})


def import_transformer_engine():
    enums = {name: enum.IntEnum(name, members, start=0) for name, members in ENUMS.items()}
    module(
        "transformer_engine_torch",
        **{name: kernel for name, kernel in vars(te_kernels).items() if not name.startswith("_")},
        **enums,
        layernorm_fwd=None,
        layernorm_bwd=None,
        get_cublasLt_version=lambda: 130000,
        get_cudnn_version=lambda: 91000,
        get_num_cublas_streams=lambda: 1,
        get_fused_attn_backend=lambda *_, **__: (enums["NVTE_Fused_Attn_Backend"].NVTE_No_Backend, "no cuDNN"),
    )
    module("einops")
    module("transformer_engine.pytorch.onnx_extensions")
    with mock.patch.dict(sys.modules, {"transformer_engine.pytorch": None, "transformer_engine.jax": None}):
        import transformer_engine

        loaded = {name: each for name, each in sys.modules.items() if each}
    sys.modules.update(loaded)
    transformer_engine.TE_DEVICE_TYPE = "cpu"
    transformer_engine.common.load_framework_extension = lambda _: None
    with mock.patch.multiple(torch.cuda, **H100):
        import transformer_engine.pytorch as te
    one_by_one = nullcontext(SimpleNamespace(wait=lambda: None))  # gloo cannot coalesce collectives
    hopper = stand_in(
        torch,
        cuda=stand_in(torch.cuda, **H100),
        distributed=stand_in(torch.distributed, _coalescing_manager=lambda **_: one_by_one),
        version=SimpleNamespace(cuda="13.0", hip=None),
        empty=on_cpu(torch.empty),
    )
    for name, each in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and vars(each).get("torch") is torch:
            each.torch = hopper
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    te.distributed._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    te.distributed._set_cuda_rng_state = lambda *_, **__: None


def use_it_on_cpus():
    from mrl.models import attention, gpt, precision

    precision.has_fp8_gpu = lambda: True
    gpt.uses_transformer_engine = lambda options, device: options.precision != "fp32"
    # Fused permutation is Triton's, and has no Python of its own to check.
    settings = gpt._expert_settings
    gpt._expert_settings = lambda *arguments: settings(*arguments) | {"moe_permute_fusion": False}
    attention.SharedPromptAttention.by_block = lambda self, *heads: self.fused(*heads, attention._te_kernel)


import_transformer_engine()
use_it_on_cpus()

from tests.support import ranks  # noqa: E402

ranks.context.set_forkserver_preload([__name__, "tests.support.preload"])
