"""Trains a tiny model at a usual size and at ten times that, so that mrl's own costs show."""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' tiny model

from transformers import AutoTokenizer

from processes import metrics_of, timed, write_rows
from tests.support.tiny import save_model
from workloads import MODEL

WORDS = [
    "How",
    "many",
    "apples",
    "does",
    "a",
    "farmer",
    "sell",
    "if",
    "she",
    "has",
    "more",
    "than",
    "twice",
    "the",
    "number",
    "that",
    "were",
    "left",
    "on",
    "Monday",
]
SIZES = {
    "rows": (100_000, 1_000_000),
    "sft-rows": (10_000, 100_000),
    "samples": (816, 8192),
    "tokens": (1600, 16_000),
    "steps": (200, 2000),
}


def word_problems(count: int) -> list[dict]:
    rng = random.Random(0)
    texts = (" ".join(rng.choices(WORDS, k=40)) for _ in range(count))
    return [{"prompt": f"{text} {n}?", "answer": str(n), "completion": text[::-1]} for n, text in enumerate(texts)]


def write_project(folder: Path, kind: str, size: int) -> Path:
    """Sequences are half prompt and half response. Datasets meet a real tokenizer and chat template."""
    has_data = kind.endswith("rows")
    sizes = {"vocab_size": 49152 if has_data else 128, "max_position_embeddings": 16384}
    model = save_model(folder / "model", "llama", shard_size="1GB", **sizes)
    if has_data:
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    else:  # so that every response reaches its limit
        for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
            settings = json.loads(Path(model, name).read_text())
            Path(model, name).write_text(json.dumps(settings | {"eos_token_id": None, "eos_token": None}))
    prompt = size // 2 if kind == "tokens" else 20
    rows = word_problems(size) if has_data else [{"prompt": f"{n:0{prompt}}", "answer": ""} for n in range(1024)]
    write_rows(folder / "rows.jsonl", rows)
    rl = {
        "rollout": {
            "prompts_per_step": size // 8 if kind == "samples" else 1 if kind == "tokens" else 4,
            "group_size": 8 if kind == "samples" else 4,
            "max_new_tokens": size // 2 if kind == "tokens" else 32 if kind == "samples" else 8,
        },
        "rewards": [
            {"type": "python", "function": f"{Path(__file__).with_name('workloads.py')}:never_constant_reward"}
        ],
    }
    config = {
        "model": {"path": model},
        "data": {"train": "rows.jsonl"},
        "run": {"dir": "run", "steps": size if kind == "steps" else 2 if kind == "samples" else 1},
    } | ({"task": "sft"} if kind == "sft-rows" else rl)
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def data_floor(folder: Path, kind: str) -> float:
    """Parsing the rows, and transformers' own batched templating and tokenising of them."""
    tokenizer, start = AutoTokenizer.from_pretrained(folder / "model"), time.perf_counter()
    with (folder / "rows.jsonl").open() as file:
        while lines := file.readlines(2**19):
            rows = list(map(json.loads, lines))
            turns = [("user", "prompt"), ("assistant", "completion")][: 1 + (kind == "sft-rows")]
            chats = [[{"role": role, "content": row[key]} for role, key in turns] for row in rows]
            tokenizer.apply_chat_template(chats, add_generation_prompt=kind == "rows", return_dict=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    print(
        "| What | Size | Command, s | To the first step, s | A step, s | First and last tenth | Peak GiB | Floor, s |"
    )
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for kind in parser.parse_args().kinds:
        for size in SIZES[kind]:
            folder = Path(tempfile.mkdtemp())
            config, started = write_project(folder, kind, size), time.time()
            usage, steps = timed("-m", "mrl", "train", "--config", config), metrics_of(folder / "run")
            seconds, tenth = [step["step_seconds"] for step in steps], -(-len(steps) // 10)
            ends = " and ".join(f"{statistics.median(part):.3f}" for part in (seconds[:tenth], seconds[-tenth:]))
            floor = f"{data_floor(folder, kind):.1f}" if kind.endswith("rows") else ""
            print(
                f"| {kind} | {size:,} | {usage.seconds:.1f} | {steps[0]['time'] - seconds[0] - started:.1f} "
                f"| {statistics.median(seconds):.3f} | {ends} | {usage.peak_gib:.2f} | {floor} |",
                flush=True,
            )
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
