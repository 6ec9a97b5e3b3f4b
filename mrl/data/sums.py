"""The demo's task: small sums."""

import json
import random
from pathlib import Path

TEST_ROWS = 100


def write_sums(folder: Path) -> None:
    """Writes train.jsonl and test.jsonl. They share no question."""
    pairs = [(a, b) for a in range(10, 70) for b in range(2, 10)]
    random.Random(0).shuffle(pairs)
    rows = [json.dumps({"question": f"What is {a} + {b}?", "answer": str(a + b)}) + "\n" for a, b in pairs]
    (folder / "test.jsonl").write_text("".join(rows[:TEST_ROWS]))
    (folder / "train.jsonl").write_text("".join(rows[TEST_ROWS:]))
