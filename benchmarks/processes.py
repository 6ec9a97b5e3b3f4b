"""Times a Python program in a process of its own, and reads and writes the files around it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# A child's peak would start from this process's size, so a small one in between starts it.
PEAK = "import os, sys; _, code, use = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)"
PEAK += "; print(f'\\n{use.ru_maxrss}'); sys.exit(code != 0)"
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_gib: float


def timed(*arguments: object) -> Usage:
    start = time.perf_counter()
    command = [sys.executable, "-c", PEAK, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    return Usage(time.perf_counter() - start, int(done.stdout.split()[-1]) / 2**20)


def restart_with_fast_allocator() -> None:
    """mrl has glibc keep freed memory. A peer's users can too, and it makes TRL up to a sixth faster."""
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ALLOCATOR)


def write_rows(file: Path, rows: Iterable[dict]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def metrics_of(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
