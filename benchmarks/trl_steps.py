"""Runs TRL's GRPOTrainer on one workload and writes a line of metrics per step, as mrl does."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from step_timer import StepTimer
from workloads import ALL_WORKLOADS, GROUP_SIZE, LEARNING_RATE, MODEL

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", choices=ALL_WORKLOADS)
parser.add_argument("--model", default=MODEL)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--micro-batch", type=int, required=True)
parser.add_argument("--precision", choices=["fp32", "bf16-autocast", "bf16"], required=True)
parser.add_argument("--generation", choices=["dynamic", "static", "continuous"], default="dynamic")
args = parser.parse_args()
workload = ALL_WORKLOADS[args.workload]


class StepLog(StepTimer):
    def on_log(self, *_, logs, **__):
        if "completions/mean_length" in logs:
            line = {"step_seconds": self.seconds[-1], "response_length_mean": logs["completions/mean_length"]}
            with (args.out / "metrics.jsonl").open("a") as file:
                print(json.dumps(line | {"time": time.time()}), file=file)


def reward(completions, answer, **_):
    return [workload.reward(c[0]["content"], a) for c, a in zip(completions, answer, strict=True)]


rows = [json.loads(line) for line in args.data.read_text().splitlines()]
GRPOTrainer(
    model=args.model,
    reward_funcs=reward,
    train_dataset=Dataset.from_list(
        [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
    ),
    callbacks=[StepLog()],
    args=GRPOConfig(
        output_dir=str(args.out),
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": torch.bfloat16 if args.precision == "bf16" else torch.float32},
        bf16=args.precision == "bf16-autocast",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // args.micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.new_tokens,
        cache_implementation="static" if args.generation == "static" else None,
        use_transformers_continuous_batching=args.generation == "continuous",
        beta=workload.kl_coef,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    ),
).train()
