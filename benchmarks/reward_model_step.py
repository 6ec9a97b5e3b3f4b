"""Seconds per step of `task: reward_model` and of TRL's RewardTrainer, one after the other on the same cores."""

import argparse
import json
import random
import statistics
import sys
import tempfile
from itertools import batched
from pathlib import Path

import torch
from transformers import AutoTokenizer

from mrl_kernels.matmul import cpu_has_bf16
from processes import metrics_of, restart_with_fast_allocator, timed, write_rows
from workloads import LEARNING_RATE, MODEL

PAIRS, STEPS = 16, 3  # the first step warms up
WORDS = ["the", "sum", "of", "two", "is", "more", "than", "one", "and", "less", "so", "it", "will", "be", "right"]
HAS_BF16 = torch.cuda.is_available() or cpu_has_bf16()
# (precision, pairs per micro-batch). On a CPU with bf16, 2 pairs and 4 tie. --sweep tries more.
TRL_FASTEST = [("bf16" if HAS_BF16 else "fp32", 4)]
TRL_SWEEP = [(p, size) for p in (["bf16", "bf16-autocast"] if HAS_BF16 else ["fp32"]) for size in (1, 2, 4, 8, 16)]


def make_rows(tokens: int, spread: float) -> list[dict]:
    """A prompt, with its chat template, and each response have about that many tokens. A word is one token."""
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(MODEL)
    template = len(
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True).input_ids
    )

    def turn(role: str, less: int = 0) -> list[dict]:
        count = round(tokens * rng.uniform(1 - spread, 1 + spread)) - less
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=max(count, 1)))}]

    rows = [
        {"prompt": turn("user", template), "chosen": turn("assistant"), "rejected": turn("assistant")}
        for _ in range(PAIRS * STEPS)
    ]

    def longest(row: dict) -> int:
        words = {key: len(turns[0]["content"].split()) for key, turns in row.items()}
        return words["prompt"] + max(words["chosen"], words["rejected"])

    # Sorted within each step, so that TRL's micro-batches need the least padding.
    return [row for step in batched(rows, PAIRS) for row in sorted(step, key=longest)]


def time_mrl(rows: list[dict], folder: Path) -> float:
    write_rows(folder / "pairs.jsonl", rows)
    config = {
        "task": "reward_model",
        "model": {"path": MODEL},
        "data": {"train": "pairs.jsonl", "shuffle": False},
        "supervised": {"batch_size": PAIRS},
        "optim": {"lr": LEARNING_RATE},
        "run": {"dir": "mrl", "save_every": None},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    timed("-m", "mrl", "train", "--config", folder / "config.yaml")
    return statistics.median(step["step_seconds"] for step in metrics_of(folder / "mrl")[1:])


def time_trl(rows: list[dict], folder: Path, precision: str, micro_batch: int) -> float:
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import RewardConfig, RewardTrainer

    from step_timer import StepTimer

    timer = StepTimer()
    options = RewardConfig(
        output_dir=str(folder / "trl"),
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": torch.bfloat16 if precision == "bf16" else torch.float32},
        bf16=precision == "bf16-autocast",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PAIRS // micro_batch,
        train_sampling_strategy="sequential",
        max_length=None,
        pad_to_multiple_of=None,
        learning_rate=LEARNING_RATE,
        max_steps=STEPS,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = RewardTrainer(MODEL, options, train_dataset=Dataset.from_list(rows), callbacks=[timer])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    median = statistics.median(timer.seconds[1:])
    print(f"TRL with {precision}, {micro_batch} pairs per micro-batch: {median:.2f} s", file=sys.stderr)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64, help="the mean length of a prompt, and of a response")
    parser.add_argument(
        "--spread", type=float, default=0.5, help="lengths vary by up to this share; 0 needs no padding"
    )
    parser.add_argument("--sweep", action="store_true", help="try more settings of TRL, and keep the fastest")
    args = parser.parse_args()
    restart_with_fast_allocator()
    rows = make_rows(args.tokens, args.spread)
    with tempfile.TemporaryDirectory() as folder:
        ours = time_mrl(rows, Path(folder))
        print(f"mrl: {ours:.2f} s", file=sys.stderr)
        trl = min(time_trl(rows, Path(folder), *each) for each in (TRL_SWEEP if args.sweep else TRL_FASTEST))
    print("| Pairs | Prompt and response tokens | mrl s/step | TRL s/step | Speed-up |\n|---|---|---|---|---|")
    print(f"| {PAIRS} | {args.tokens} ± {args.spread:.0%} each | {ours:.2f} | {trl:.2f} | {trl / ours:.2f}x |")


if __name__ == "__main__":
    main()
