"""The kinds of value in a supervised row, and errors that name the row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from mrl.config.data import Data, EvalSet
from mrl.data.columns import find_problems, is_blank, is_text, nested
from mrl.data.reader import Table
from mrl.errors import UserError
from mrl.types import Messages, Row

WORDS = {"+": 1.0, "-": 0.0, "yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class BadRow(ValueError):
    """`naming` makes a `UserError` of it."""


@contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{where}: {error}; fix or remove that row") from None


@dataclass(frozen=True)
class Dataset:
    table: Table
    data: Data
    own: EvalSet | None = None
    prompted: set[int] = field(default_factory=set)  # the rows whose prompts have been asked for

    @property
    def prompt_key(self) -> str:
        return (self.own and self.own.prompt_key) or self.data.prompt_key

    def prompts(self, needs_one: Callable[[Row], bool]) -> dict[int, str | Messages]:
        """By the row's index. Other rows hold theirs in a layout of their own."""
        wanted = [index for index, row in enumerate(self.table.rows) if needs_one(row)]
        self.prompted.update(wanted)
        found = find_problems(self.table.select(wanted), self.data, self.own).prompts if wanted else []
        return dict(zip(wanted, found, strict=True))

    def each[T](self, parse: Callable[[int, Row], T]) -> list[T]:
        parsed: list[T] = []
        try:
            for index, row in enumerate(self.table.rows):
                parsed.append(parse(index, row))
        except BadRow:
            with naming(self.table.where(len(parsed))):
                raise
        return parsed


def has(row: Row, *keys: str) -> bool:
    """Parquet and CSV give a row every column that any row has."""
    return not any(map(is_blank, map(row.get, keys)))


def unknown_layout(row: Row, known: str) -> BadRow:
    filled = ", ".join(repr(key) for key in row if has(row, key))
    return BadRow(f"expected {known}, but it fills in {filled or 'no column'}")


def as_string(value: Any, key: str = "it") -> str:
    if isinstance(value, bool) or not (is_text(value) or isinstance(value, int | float)):
        raise BadRow(f"{key} must be text, got {value!r:.80}")
    return str(value)


def as_chance(value: Any, key: str = "it") -> float:
    word = str(value).strip().lower()
    with suppress(ValueError):
        if 0 <= (number := WORDS[word] if word in WORDS else float(word)) <= 1:
            return number
    raise BadRow(f"{key} must be + or -, Yes or No, true or false, or a number from 0 to 1, got {value!r:.80}")


def as_truth(value: Any, key: str) -> bool:
    with suppress(BadRow):
        if (chance := as_chance(value)) in (0, 1):
            return bool(chance)
    raise BadRow(f"{key} must be true or false, 1 or 0, Yes or No, or + or -, got {value!r:.80}")


String = Annotated[str, BeforeValidator(lambda value: as_string(value))]
Chance = Annotated[float, BeforeValidator(lambda value: as_chance(value))]
Nested = BeforeValidator(nested)


def parse[M: BaseModel](layout: type[M], row: Row) -> M:
    try:
        return layout.model_validate(row)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["ctx"]["error"] if first["type"] == "value_error" else first["msg"].lower()
        raise BadRow(f"in '{'.'.join(map(str, first['loc']))}', {problem}") from None


def is_chat(value: Any) -> bool:
    turns = nested(value)
    if isinstance(value, str):  # a reply may be JSON of its own
        return isinstance(turns, list) and bool(turns) and all(_speaker(turn) for turn in turns)
    return isinstance(turns, list)


def _speaker(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return None
    if "from" in turn and "value" in turn:
        return SHAREGPT_ROLES.get(str(turn["from"]), turn["from"])
    return turn.get("role") if "content" in turn or "tool_calls" in turn else None


def as_turns(value: Any, key: str) -> Messages:
    """Text is one turn of the assistant."""
    if not is_chat(value):
        return [{"role": "assistant", "content": as_string(value, f"'{key}'")}]
    turns = []
    for turn in nested(value):
        if not isinstance(role := _speaker(turn), str):
            raise BadRow(f"'{key}' must be text or a list of {{role, content}} messages, and holds {turn!r:.80}")
        content = turn.get("content", turn.get("value"))
        content = "" if content is None and turn.get("tool_calls") else as_string(content, f"each content in '{key}'")
        extras = {name: item for name, item in turn.items() if item is not None and name not in ("from", "value")}
        turns.append(extras | {"role": role, "content": content})
    if not turns:
        raise BadRow(f"'{key}' holds no message")
    return turns
