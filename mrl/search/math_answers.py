"""Compares responses' final answers with each other, read as the `math` reward reads them. Workers run this."""

import random
from contextlib import suppress
from typing import Any, NamedTuple

from mrl.reward.math import is_left_to_compute, last_number, parse_response


class Answer(NamedTuple):
    """Answers of one spelling are equal. Those of different outlines are not, so need no comparing."""

    spelling: str
    outline: str


def _final_answer(response: str) -> list[Any]:
    """What `is_correct` reads, where the answer is right."""
    found = parse_response(response)
    with suppress(Exception):  # SymPy raises many kinds
        if is_left_to_compute(found[0]) and found[0].doit().is_Number:
            return last_number(response)
    return found


def read_answer(response: str) -> Answer | None:
    if not (found := _final_answer(response)):
        return None
    try:
        return Answer(f"{type(found[0]).__name__} {found[0]}", _outline(found[0]))
    except Exception:  # SymPy raises many kinds
        return Answer(found[-1], "unknown") if isinstance(found[-1], str) else None


def have_same_answer(first: str, second: str) -> bool:
    from math_verify import verify

    one, other = _final_answer(first), _final_answer(second)
    return verify(one, other, timeout_seconds=0) or verify(other, one, timeout_seconds=0)


def _outline(answer: Any) -> str:
    """Its value at an arbitrary point, or the values of its parts in any order."""
    import sympy

    if isinstance(answer, str):
        return answer.strip()
    if isinstance(answer, sympy.And) and all(isinstance(link, sympy.Eq) for link in answer.args):
        answer = getattr(answer, "_unsorted_args", answer.args)[-1]  # math-verify keeps a chain's order there
        return _outline(answer.rhs)
    if isinstance(answer, sympy.Eq):
        names_a_value = answer.lhs.is_Symbol or not answer.rhs.free_symbols | answer.lhs.free_symbols
        return _outline(answer.rhs) if names_a_value else "equation"
    if isinstance(answer, sympy.logic.boolalg.Boolean) and not answer.is_Symbol:
        return _outline(answer.as_set())
    if isinstance(answer, sympy.Set | sympy.Tuple | sympy.MatrixBase):
        parts = answer.flat() if isinstance(answer, sympy.MatrixBase) else answer.args
        values = (_outline(part) for part in parts if part is not sympy.true and part is not sympy.false)
        return " ".join(sorted({value for outline in values for value in outline.split()}))
    point = {symbol: random.Random(symbol.name.lower()).uniform(1, 2) for symbol in answer.free_symbols}
    value = complex(answer.doit().subs(point).evalf())
    # math-verify rounds decimals to six places.
    return ",".join(f"{round(part, 6) + 0.0:.12g}" for part in (value.real, value.imag))
