"""Reads the scored completions of AceCode rows."""

from dataclasses import dataclass
from typing import Any

from mrl.data.columns import nested
from mrl.data.reader import Table
from mrl.errors import UserError

COLUMN = "inferences"


@dataclass(frozen=True)
class Inference:
    model: str
    completion: Any
    pass_rate: float


def read_inferences(table: Table, fix: str) -> list[list[Inference]]:
    table.require(COLUMN, fix)
    found = []
    for index, row in enumerate(table.rows):
        try:
            found.append(_parse(row.get(COLUMN)))
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{table.where(index)}: '{COLUMN}' must be a list of {{model_name, completion, pass_rate}} with rates "
                f"from 0 to 1, got {row.get(COLUMN)!r:.80}; fix or remove that row"
            ) from None
    return found


def _parse(cell: Any) -> list[Inference]:
    if not isinstance(items := nested(cell), list):
        raise TypeError
    found = [Inference(str(item["model_name"]), item.get("completion"), float(item["pass_rate"])) for item in items]
    if not all(0 <= inference.pass_rate <= 1 for inference in found):
        raise ValueError
    return found
