"""The demo's task: small sums."""

import json
import random
from pathlib import Path

TRAIN_ROWS, TEST_ROWS = 512, 64


def write_sums(folder: Path) -> None:
    """Writes train.jsonl and test.jsonl. They share no pair of terms, in either order."""
    pairs = [(a, b) for a in range(1, 61) for b in range(1, min(a, 39) + 1)]
    random.Random(0).shuffle(pairs)
    rows = [json.dumps({"question": f"What is {a} + {b}?", "answer": str(a + b)}) + "\n" for a, b in pairs]
    (folder / "test.jsonl").write_text("".join(rows[:TEST_ROWS]))
    (folder / "train.jsonl").write_text("".join(rows[TEST_ROWS : TEST_ROWS + TRAIN_ROWS]))
