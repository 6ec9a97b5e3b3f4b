"""Finds and checks each row's prompt and answer."""

import json
import math
from dataclasses import dataclass
from typing import Any

from mrl.data.reader import Table
from mrl.errors import UserError
from mrl.types import Messages

DEFAULT_ANSWER_KEY = "answer"


@dataclass(frozen=True)
class Problems:
    table: Table
    prompts: list[str | Messages]
    answers: list[Any]


def find_problems(table: Table, prompt_key: str, answer_key: str | None, needs_answer: bool) -> Problems:
    table.require(prompt_key, "Set data.prompt_key to the column of prompts")
    if answer_key or needs_answer:
        table.require(answer_key or DEFAULT_ANSWER_KEY, "Set data.answer_key to the column of answers")
    answer_key = answer_key or DEFAULT_ANSWER_KEY
    prompts = [_as_prompt(row.get(prompt_key)) for row in table.rows]
    answers = [row.get(answer_key) for row in table.rows]
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        if not _is_prompt(prompt):
            raise UserError(
                f"{table.where(index)}: '{prompt_key}' must be text or a list of {{role, content}} messages, "
                f"got {prompt!r:.80}; fix or remove that row"
            )
        if needs_answer and _is_blank(answer):
            raise UserError(f"{table.where(index)}: '{answer_key}' is empty; fill it in or remove that row")
    return Problems(table, prompts, answers)


def _as_prompt(value: Any) -> Any:
    """A table without nested columns holds messages as JSON text."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        try:
            parsed = json.loads(value)
        except json.JSONDecodeError:
            return value
        return parsed if _is_prompt(parsed) else value
    return value


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(message, dict) and _is_text(message.get("role")) and _is_text(message.get("content"))
            for message in value
        )
    return _is_text(value) and not _is_blank(value)


def _is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer accepts."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _is_blank(value: Any) -> bool:
    return value in (None, []) or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()
