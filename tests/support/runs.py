"""Whole training runs on a tiny model."""

import json
from pathlib import Path

from mrl.config.load import load_config
from mrl.config.schema import Config
from tests.support.ranks import spawn

REWARDS = """
def lowercase(sample):
    return sum(c.islower() for c in sample.response) / len(sample.response_ids)

async def brevity(sample):
    return -len(sample.response_ids) / 10

def constant(sample):
    return 0.35

def row_number(sample):
    return sample.row["n"]

def not_a_number(sample):
    return float("nan")

def when(sample):
    import time

    return time.time() % 1e5

def broken(sample):
    return 1 / 0
"""


def write_project(folder, model, rows=10):
    lines = [json.dumps({"prompt": f"Q{n}" + "?" * (n % 4), "answer": str(n), "n": n}) for n in range(rows)]
    (folder / "train.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "rewards.py").write_text(REWARDS)
    config = {
        "model": {"path": model, "precision": "fp32"},
        "data": {"train": "train.jsonl"},
        "rollout": {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 8},
        "rewards": [{"type": "python", "function": "rewards.py:lowercase"}],
        "optim": {"lr": 1e-3},
        "run": {"dir": "run", "steps": 2, "save_every": None},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def train(config_file, *overrides, ranks=1, before=lambda: None):
    config = load_config(Config, config_file, overrides)

    def run():
        from mrl.train.start import run_training

        before()
        run_training(config)

    spawn(ranks, run)
    return Path(config.run.dir)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
