"""The flags and environment that servers are launched with."""

import os
from dataclasses import dataclass

from mrl.config.model import Precision
from mrl.config.sglang import SGLang
from mrl.models.architecture import Architecture
from mrl.models.hub import model_folder
from mrl.models.precision import parameter_dtype
from mrl.rollout.sglang.fp8 import reloadable_fp8
from mrl.rollout.sglang.placement import COLOCATED_MEMORY_FRACTION, CPU_ENGINE_TOKENS
from mrl.rollout.sglang.process import Launch
from mrl.rollout.sglang.requirements import sglang_python

# Among these, TORCHELASTIC_USE_AGENT_STORE would make a server wait for torchrun's store.
TRAINER_ONLY = (
    "TORCHELASTIC_",
    "MASTER_",
    "RANK",
    "LOCAL_",
    "GROUP_",
    "ROLE_",
    "WORLD_SIZE",
    "CUDA_DEVICE_MAX_CONN",
    "CUDA_VISIBLE_",
)
COLOCATED_GPU_FLAGS = f"--enable-memory-saver --mem-fraction-static {COLOCATED_MEMORY_FRACTION}"
CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    f"--disable-overlap-schedule --sleep-on-idle --skip-server-warmup --max-total-tokens {CPU_ENGINE_TOKENS}"
)


@dataclass(frozen=True)
class Served:
    arch: Architecture
    precision: Precision
    is_frozen: bool = False  # it reads its weights from disk, and gets none from the trainer


def plan_launch(served: Served, options: SGLang, keys: dict[str, str], machines: list[str], has_gpus: bool) -> Launch:
    is_elsewhere = options.ray_address and len(machines) > 1  # the job's own machines share the leader's files
    path = served.arch.path if is_elsewhere else str(model_folder(served.arch.path, weights=served.is_frozen))
    dtype = str(parameter_dtype(served.precision)).removeprefix("torch.")
    flags = ["--model-path", path, "--tp-size", str(options.tp), "--dtype", dtype]
    flags += ["--weight-version", "0"] if served.is_frozen else ["--load-format", "dummy"]
    flags += ["--sampling-defaults", "openai"]  # and not the model's own top-k or repetition penalty
    environment = {name: value for name, value in os.environ.items() if not name.startswith(TRAINER_ONLY)}
    if len(machines) > 1 and environment.get("GLOO_SOCKET_IFNAME") == "lo":
        del environment["GLOO_SOCKET_IFNAME"]
    if not has_gpus:
        flags += CPU_FLAGS.split()
        environment = {
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": _cores_by_rank(options.tp),
        } | environment
    elif options.is_colocated:
        flags += COLOCATED_GPU_FLAGS.split() + ["--enable-weights-cpu-backup"] * served.is_frozen
    environment |= keys | {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    last_flags, settings = _precision_and_users_flags(served, options)
    return Launch(sglang_python(options), flags + last_flags, environment | settings, machines)


def _precision_and_users_flags(served: Served, options: SGLang) -> tuple[list[str], dict[str, str]]:
    if served.precision != "fp8":
        return options.args, {}
    if served.is_frozen:  # it quantises what it reads, a row at a time
        return ["--quantization", "fp8", *options.args], {}
    return reloadable_fp8(served.arch, options)


def _cores_by_rank(tp: int) -> str:
    cores = sorted(os.sched_getaffinity(0))
    return "|".join(",".join(map(str, cores[rank % len(cores) :: tp])) for rank in range(tp))
