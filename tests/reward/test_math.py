import json
from contextlib import closing

import pytest

from mrl.config.data import Data, Source
from mrl.config.rewards import MathReward
from mrl.data.columns import find_problems
from mrl.data.reader import read_table
from mrl.errors import UserError
from mrl.reward.math import Math
from mrl.reward.workers import LocalWorkers
from mrl.types import Sample, Score

CASES = [
    ("So she makes 18 dollars.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
    ("So she makes 9 dollars.", "9 * 2 = <<9*2=18>>18\n#### 18", 0),
    ("The total is 1000.", "#### 1,000", 1),
    ("The answer needs $5$ steps.\n#### 18", "#### 18", 1),
    ("#### 1. Add them\nWe get 18.", "18", 1),
    ("It is $\\boxed{0.5}$", "\\frac{1}{2}", 1),
    ("\\boxed{1 + x}", "$x+1$", 1),
    ("-3", -3, 1),
    ("3", -3, 0),
    ("It is 0", 0, 1),
    ("0.00001", 1e-5, 1),
    ("0.00001", "1e-05", 1),
    ("0.0001", "1e-05", 0),
    ("\\boxed{1e-05}", 1e-5, 1),
    ("\\boxed{2e - 1}", "2e-1", 1),
    ("It is -3.5", "\uff0d\uff13\uff0e\uff15", 1),
    ("It is 3.5", "\uff0d\uff13\uff0e\uff15", 0),
    ("It is \uff11\uff12", "12", 1),
    ("\\boxed{\uff11\uff0f\uff12}", "\uff11\uff0f\uff12", 1),
    ("It is 32", "3\N{SUPERSCRIPT TWO}", 0),
    ("It is -3", "\N{MINUS SIGN}3", 1),
    ("It is \N{MINUS SIGN}3", "3", 0),
    ("It is \N{MINUS SIGN}3", "-3", 1),
    ("18", 18.0, 1),
    ("It costs $18.", "$18", 1),
    ("7", ["3", "7"], 1),
    ("", "7", 0),
    ("1200", "1\N{NO-BREAK SPACE}200", 1),
    ("To convert 43 + 30 into", "73", 0),
    ("\\boxed{43 + 30}", "73", 0),
    ("$6 \\times 7$", "42", 0),
    ("Think of 80 - 7 first", "73", 0),
    ("The answer to 43 + 30 is 73.", "73", 1),
    ("The answer to 43 + 30 is 70.", "73", 0),
    ("43 + 30 = 73", "73", 1),
    ("$43 + 30 = 73$", "73", 1),
    ("It is 3/4", "0.75", 1),
    ("\\boxed{-\\frac{3}{4}}", "-0.75", 1),
    ("\\boxed{1\\frac{1}{2}}", "1.5", 1),
    ("\\boxed{2^{10}}", "1024", 1),
    ("\\boxed{\\sqrt{2} + 1}", "1 + \\sqrt{2}", 1),
]


@pytest.fixture(scope="module")
def reward():
    with closing(LocalWorkers(1)) as workers:
        yield Math(MathReward(type="math", timeout_seconds=3), workers)


def verdicts(reward, cases):
    return reward.score([Sample("", response, answer, {}, 0, [], []) for response, answer, *_ in cases])


def score(reward, cases):
    return [verdict.value for verdict in verdicts(reward, cases)]


def test_worked_cases(reward):
    assert [(*case[:2], found) for case, found in zip(CASES, score(reward, CASES), strict=True)] == CASES


def test_a_comma_in_a_number_is_refused_only_between_semicolons(reward, tmp_path):
    def check(text):
        (tmp_path / "rows.csv").write_text(text)
        reward.check(find_problems(read_table(Source(path=str(tmp_path / "rows.csv"))), Data()))

    check('prompt,answer\nroots,"3,5"\n')
    check("prompt;answer\nroots;3, 5\nhalf of 7;3.5\n")
    for answer in ("3,5", "-1.234,5", "1,00E-05", "12,5 %", "1\xa0234,5", "3,5e-05", "+3,5", "3,50 €", "\u22123,5"):
        with pytest.raises(UserError, match=r"line 3: the comma.*decimal mark"):
            check(f"prompt;answer\none;1\nother;{answer}\n")


def test_an_answer_can_neither_hang_the_checker_nor_run_as_code(reward, tmp_path):
    code = f"\\boxed{{__import__('pathlib').Path('{tmp_path}/ran').touch()}}"
    found = verdicts(reward, [("\\boxed{9^{9^{9^{9}}}}", "1"), (code, "1"), ("2", "2")])
    assert found == [Score(0, "timeouts"), Score(0), Score(1)]
    assert not (tmp_path / "ran").exists()


def test_gsm8k_solutions_match_their_own_answers_only(reward, public_data):
    answers = [json.loads(line)["answer"] for line in (public_data / "gsm8k/test.jsonl").read_text().splitlines()]
    assert score(reward, [(answer, answer) for answer in answers]) == [1] * len(answers)
    assert score(reward, [(answer + "1", answer) for answer in answers]) == [0] * len(answers)
