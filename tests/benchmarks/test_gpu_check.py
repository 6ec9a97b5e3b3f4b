import json
import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from importlib.metadata import packages_distributions

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.gpu_check.__main__ import PYTEST, prepare_environment
from benchmarks.gpu_check.parts import ROOT, Part, run_together
from benchmarks.gpu_check.report import FAULT, Report
from benchmarks.shapes import QWEN3_1_7B, TOY
from tests.support.bare import bare_python

FILES = {
    "mixed": """
import pytest, from_a_wheel
def test_passes(): assert from_a_wheel.NUMBER == 7
def test_fails(): raise MemoryError("out of | memory")
def test_skips(): pytest.skip("needs 2 GPUs")
""",
    "hangs": """
import pathlib, subprocess
def test_first(): pass
def test_hangs():
    child = subprocess.Popen(["sleep", "100"])
    pathlib.Path(__file__).with_name("pid").write_text(str(child.pid))
    child.wait()
def test_last(): pass
""",
    "crashes": "import os\ndef test_crashes(): os.kill(os.getpid(), 9)",
    "broken": "import no_such_module",
    "absent": "import pytest\npytest.importorskip('no_such_module')",
}


def test_each_outcome_is_reported_whatever_the_other_parts_do(tmp_path):
    with zipfile.ZipFile(tmp_path / "from_a_wheel-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("from_a_wheel.py", "NUMBER = 7")
    parts = {}
    for name, source in FILES.items():
        (file := tmp_path / f"test_{name}.py").write_text(source)
        parts[name] = Part(name, [*PYTEST, f"--rootdir={tmp_path}", str(file), "--outcomes"], tmp_path)
    run_together(list(parts.values()), prepare_environment(tmp_path, tmp_path, True), 10)

    text = Report({}, False, list(parts.values())).markdown(0)
    for expected in (
        "Check FAILED",
        "test_passes` | passed",
        r"test_fails` | failed | MemoryError: out of \| memory |",
        "test_skips` | skipped | needs 2 GPUs",
        "test_first` | passed",
        "test_hangs` | did not finish",
        "test_last` | not run",
        "hangs ran out of time after 10 s",
        "crashes was ended by signal 9",
        "test_broken.py` | failed | ModuleNotFoundError",
        "test_absent.py` | skipped | could not import",
    ):
        assert expected in text
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([child], timeout=5)  # a killed process ends only once it is scheduled
        assert child.status() == psutil.STATUS_ZOMBIE
    assert Report({}, False, [parts["absent"]]).problems() == ["No test passed."]


def test_a_missed_target_is_shown_and_only_faults_fail(tmp_path):
    missed = {"work": "GAE", "figure": 0.75, "unit": "ms", "target": "at most 0.5 ms", "met": False}
    writes = "import sys; open(sys.argv[2].removeprefix('--json='), 'w').write(sys.argv[1])"
    slow = Part("slow", ["-c", writes, json.dumps([missed]), "--json"], tmp_path)
    silent = Part("silent", ["-c", "pass", "--json"], tmp_path)
    run_together([slow, silent], os.environ, 30)
    text = Report({}, False, benchmarks=[slow]).markdown(0)
    assert "Check passed" in text and "| GAE | 0.75 ms | at most 0.5 ms | **missed** |" in text
    assert "missed" not in Report({}, True, benchmarks=[slow]).markdown(0)
    faulty = Report({"Triton": FAULT + "no compiler"}, False, benchmarks=[slow, silent])
    assert faulty.problems() == ["Triton has a fault.", "silent left no results."]


def test_the_operations_counted_are_those_of_hugging_faces_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_step import training_flops

    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_1_7B))
    assert round(real.num_parameters() / 1e7) == 172

    prompt, reply, length = 11, 6, 11 + 5 + 5  # two replies share the prompt
    sees = torch.ones(length, length).tril()
    sees[-5:, prompt:-5] = 0
    model = AutoModelForCausalLM.from_config(Qwen3Config(**TOY), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, length, dtype=torch.long), logits_to_keep=2 * reply).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    attention = counts[torch.ops.aten.bmm] * float(sees.mean())  # the eager form also computes what it masks
    assert training_flops(TOY, length, 2, prompt, reply) == pytest.approx(counts[torch.ops.aten.mm] + attention, 1e-4)


def test_no_benchmark_hides_an_installed_package():
    """A script's folder comes first on its path, and transformers imports a package named `kernels`."""
    assert not {file.stem for file in ROOT.glob("benchmarks/*.py")} & packages_distributions().keys()


def gpu_check(python, out, *arguments):
    command = [python, "-m", "benchmarks.gpu_check", "--out", out, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MRL_SGLANG_PYTHON": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_it_refuses_without_a_gpu(tmp_path):
    result = gpu_check(sys.executable, tmp_path / "out")
    assert result.returncode == 1 and "finds no GPU" in result.stderr and "--rehearse" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.stack
def test_a_rehearsal_passes_with_only_the_packages_that_it_asks_for(tmp_path):
    result = gpu_check(
        bare_python(tmp_path / "bare"), tmp_path / "out", "--rehearse", "--wheels", tmp_path, "--minutes=20"
    )
    assert (tmp_path / "out/report.md").exists(), result.stderr
    report = (tmp_path / "out/report.md").read_text()
    assert result.returncode == 0 and "Rehearsal passed" in report, report
    assert "[qwen3-bf16]` | passed" in report and "test_a_colocated_server_follows_the_trainer` | skipped" in report
    assert "against the matrix peak" in report and "skipped for want of trl" in report
