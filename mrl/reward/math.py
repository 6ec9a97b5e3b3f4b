"""The `math` reward: 1 if math-verify finds the response's final answer equal to the row's."""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mrl.config.rewards import MathReward
from mrl.data.columns import Problems
from mrl.errors import UserError
from mrl.reward.base import Reward
from mrl.reward.workers import Lost, Workers
from mrl.types import Sample, Score

GSM8K_MARK = re.compile(r"^.*(?<!#)####[ \t]*(\S[^\n]*)\s*\Z", re.DOTALL)
DELIMITED_LATEX = re.compile(r"\\boxed|(?<!\\)\$.+(?<!\\)\$|\\\(|\\\[", re.DOTALL)
THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}\b)")
EXPONENT_FORM = re.compile(r"-?\d+(\.\d+)?e[+-]?\d{1,3}")
COMMA_IN_NUMBER = re.compile(r"[-+]?[\d.\s]*\d,\d+([Ee][+-]?\d+)?\s*[%€]?")
NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
GSM8K_RESPONSE = re.compile(r"(?<!#)####[ \t]*\$?(-?\d[\d,./]*?)\.?[ \t]*$", re.MULTILINE)
# Full-width numbers and the typeset minus. NFKC would also turn a square into a last digit, and a sentence's comma into
# a mark of thousands.
TO_ASCII = {ord(plain) + 0xFEE0: plain for plain in "0123456789.+-/%"} | {ord("\N{MINUS SIGN}"): "-"}


def _as_text(answer: Any) -> str:
    return str(answer).translate(TO_ASCII).strip()


def reference_texts(answer: Any) -> tuple[str, ...]:
    """The row's accepted answers, as LaTeX that math-verify will find."""
    if isinstance(answer, list):
        return tuple(text for item in answer for text in reference_texts(item))
    text = THOUSANDS_SPACE.sub("", GSM8K_MARK.sub(r"\1", _as_text(answer)))
    if EXPONENT_FORM.fullmatch(text):  # how Python writes 0.00001; in LaTeX, that e is Euler's number
        return f"\\boxed{{{Decimal(text):f}}}", f"\\boxed{{{text}}}"
    return (text if DELIMITED_LATEX.search(text) else f"\\boxed{{{text}}}",)


@lru_cache(maxsize=1024)
def _parse_reference(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=0)


def parse_response(response: str) -> list[Any]:
    from math_verify import parse

    response = response.translate(TO_ASCII)
    marked = GSM8K_RESPONSE.findall(response)
    return parse(f"\\boxed{{{marked[-1]}}}" if marked and "\\boxed" not in response else response, parsing_timeout=0)


def last_number(response: str) -> list[Any]:
    from math_verify import parse

    return parse(" ".join(NUMBER.findall(response.translate(TO_ASCII))[-1:]), parsing_timeout=0)


def is_correct(response: str, references: tuple[str, ...]) -> bool:
    from math_verify import verify

    found = parse_response(response)
    for reference in map(_parse_reference, references):
        # math-verify would work out "43 + 30" itself, and a policy soon learns to repeat the question.
        wants_number = bool(reference) and getattr(reference[0], "is_Number", False)
        restated = wants_number and bool(found) and is_left_to_compute(found[0])
        if verify(reference, last_number(response) if restated else found, timeout_seconds=0):
            return True
    return False


def is_left_to_compute(expression: Any) -> bool:
    """A sum, or a product of whole numbers. Fractions, powers and percentages are ways to write a number."""
    if getattr(expression, "is_Mul", False):
        whole = [factor for factor in expression.args if factor.is_Integer and abs(factor) != 1]
        return len(whole) > 1 or any(map(is_left_to_compute, expression.args))
    return getattr(expression, "is_Add", False)


def start_worker() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    is_correct("$1$", ("$1$",))  # imports and builds the parser outside any answer's time limit


class Math(Reward):
    """Checks run in processes that can be killed: math-verify's own alarm cannot interrupt 9^9^9^9."""

    incidents = ("timeouts", "crashes")

    def __init__(self, config: MathReward, workers: Workers) -> None:
        self.timeout, self.workers = config.timeout_seconds, workers

    def check(self, problems: Problems) -> None:
        problems.require_answers()
        for index, answer in enumerate(problems.answers):
            if isinstance(answer, dict):
                raise UserError(
                    f"{problems.table.where(index)}: a math answer must be text or a number, got {answer!r:.80}; "
                    "set data.answer_key to the column of final answers"
                )
            if problems.table.has_semicolons and COMMA_IN_NUMBER.fullmatch(_as_text(answer)):
                raise UserError(
                    f"{problems.table.where(index)}: the comma in the answer {answer!r} may be a decimal mark; write "
                    "decimals with a point, thousands with no mark, and a space after each comma of a list"
                )
        self.workers.warm_up(start_worker)  # while the model loads

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        cases = [(sample.response, reference_texts(sample.answer)) for sample in samples]
        distinct = list(dict.fromkeys(cases))
        results = self.workers.map(is_correct, distinct, self.timeout, start_worker)
        scores = (result.as_score(0.0) if isinstance(result, Lost) else Score(float(result)) for result in results)
        found = dict(zip(distinct, scores, strict=True))
        return [found[case] for case in cases]
