"""Whole commands, from start to exit, each beside a plain script that does the same work (floors.py)."""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from processes import timed, write_rows
from workloads import MODEL

FLOORS = Path(__file__).with_name("floors.py")
WORDS = ["so", "the", "sum", "of", "both", "is", "twice", "what", "we", "had", "and", "then", "add", "one", "more"]
PATTERN = {"type": "format", "pattern": "boxed"}
# The reward, its floor, the number of rows and their format.
SCORES = {
    "math": ({"type": "math"}, "math", 20_000, "jsonl"),
    "format": (PATTERN, "pattern", 200_000, "jsonl"),
    "format-csv": (PATTERN, "pattern", 200_000, "csv"),
    "format-parquet": (PATTERN, "pattern", 200_000, "parquet"),
    "repetition": ({"type": "repetition"}, "repetition", 200_000, "jsonl"),
    "python": ({"type": "python", "function": "reward.py:is_boxed"}, "pattern", 200_000, "jsonl"),
    "overlong": ({"type": "overlong"}, "length", 200_000, "jsonl"),
    "reward_model": ({"type": "reward_model", "model": "scorer"}, "classifier", 256, "jsonl"),
}
FEW_ROWS = 8

# What is timed, mrl's arguments, and the floor's.
Case = tuple[str, list[object], list[object]]


def responses(count: int) -> list[dict]:
    """Groups of 8, with about 60 words in a response."""
    rng = random.Random(0)
    return [
        {
            "prompt": f"What is {n // 8} + {n // 8}?",
            "response": f"{' '.join(rng.choices(WORDS, k=rng.randint(30, 90)))} \\boxed{{{n // 4}}}",
            "answer": str(n // 8 * 2),
        }
        for n in range(count)
    ]


def scoring(name: str, folder: Path) -> Iterator[Case]:
    entry, floor, most, suffix = SCORES[name]
    (folder / "reward.py").write_text("def is_boxed(sample):\n    return 'boxed' in sample.response\n")
    model = {"length": [MODEL], "classifier": [folder / "scorer"]}.get(floor, [])
    if floor == "classifier":
        AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).save_pretrained(*model)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(*model)
    config = folder / "config.yaml"
    config.write_text(json.dumps({"rewards": [entry], "model": {"path": MODEL if floor == "length" else None}}))
    for count in (FEW_ROWS, most):
        rows, file, output = responses(count), folder / f"rows.{suffix}", folder / "scored.jsonl"
        if suffix == "jsonl":
            write_rows(file, rows)
        else:
            getattr(pandas.DataFrame(rows), f"to_{suffix}")(file, index=False)
        command = ["score", "--config", config, "--input", file, "--output", output]
        yield f"score: {name}, {count:,} rows", command, [floor, file, output, *model]


def exporting(name: str, folder: Path) -> Iterator[Case]:
    write_rows(folder / "rows.jsonl", responses(FEW_ROWS))
    config = {"task": "sft", "model": {"path": MODEL}, "data": {"train": "rows.jsonl"}, "run": {"dir": "run"}}
    (folder / "config.yaml").write_text(json.dumps(config))
    timed("-m", "mrl", "train", "--config", folder / "config.yaml")
    yield (
        name,
        ["export", folder / "run", "--output", folder / "ours"],
        ["resave", folder / "run/hf", folder / "theirs"],
    )


def main() -> None:
    cases = dict.fromkeys(SCORES, scoring) | {"export": exporting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases), help=", ".join(cases))
    print("| Command | mrl, s | Floor, s | Ratio | mrl GiB | Floor GiB |\n|---|---|---|---|---|---|")
    for name in parser.parse_args().names:
        with TemporaryDirectory() as folder:
            for title, command, plain in cases[name](name, Path(folder)):
                ours, floor = timed("-m", "mrl", *command), timed(FLOORS, *plain)
                print(
                    f"| {title} | {ours.seconds:.2f} | {floor.seconds:.2f} | {ours.seconds / floor.seconds:.1f}x "
                    f"| {ours.peak_gib:.2f} | {floor.peak_gib:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
