"""A command's work as a plain script on the same libraries, with no checks: `floors.py NAME INPUT OUTPUT [MODEL]`."""

import json
import re
import sys
from itertools import batched
from multiprocessing import Pool
from pathlib import Path

HF_BATCH = 8


def read(path: str) -> list[dict]:
    if path.endswith(".parquet"):
        import pyarrow.parquet

        return pyarrow.parquet.read_table(path).to_pylist()
    with open(path, newline="") as file:
        import csv

        return list(csv.DictReader(file) if path.endswith(".csv") else map(json.loads, file))


def _is_right(row: dict) -> float:
    from math_verify import parse, verify

    return float(verify(parse(f"${row['answer']}$"), parse(row["response"])))


def math(rows: list[dict]) -> list[float]:
    with Pool() as pool:
        return pool.map(_is_right, rows)


def pattern(rows: list[dict]) -> list[float]:
    return [float(bool(re.search("boxed", row["response"]))) for row in rows]


def repetition(rows: list[dict]) -> list[float]:
    words = (row["response"].lower().split() for row in rows)
    return [len(set(zip(each, each[1:], each[2:], strict=False))) / (len(each) - 2) - 1 for each in words]


def length(rows: list[dict], model: str) -> list[float]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    parts = (tokenizer([row["response"] for row in part])["input_ids"] for part in batched(rows, 1024))
    return [len(ids) for part in parts for ids in part]


def classifier(rows: list[dict], model: str) -> list[float]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from mrl_kernels.matmul import cpu_has_bf16

    tokenizer, scores = AutoTokenizer.from_pretrained(model), []
    scorer = AutoModelForSequenceClassification.from_pretrained(
        model, dtype="bfloat16" if cpu_has_bf16() else "float32"
    )
    rows.sort(key=lambda row: len(row["response"]))
    for part in batched(rows, HF_BATCH):
        chats = [
            [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}] for r in part
        ]
        with torch.inference_mode():
            inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
            scores += scorer(**inputs, use_cache=False).logits[:, 0].tolist()
    return scores


def resave(source: str, output: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(source).save_pretrained(output)


if __name__ == "__main__":
    name, source, output, *model = sys.argv[1:]
    if name == "resave":
        resave(source, output)
    else:
        rewards = globals()[name](rows := read(source), *model)
        lines = (json.dumps(row | {"reward": reward}) + "\n" for row, reward in zip(rows, rewards, strict=True))
        Path(output).write_text("".join(lines))
