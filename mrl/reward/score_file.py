"""Scores a dataset of responses, for `mrl score`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from mrl.config.data import Source
from mrl.config.rewards import reward_layouts
from mrl.config.schema import ScoreConfig
from mrl.data.chat import ChatFormat
from mrl.data.columns import Problems, find_problems
from mrl.data.lasting import lasting_objects
from mrl.data.reader import read_table
from mrl.data.supervised.cells import Dataset, as_string
from mrl.data.text import encode_all
from mrl.data.writer import JsonLinesOutput
from mrl.errors import UserError
from mrl.parallel.launcher import check_ranks, is_leader
from mrl.reward.combined import CombinedReward, RewardPool
from mrl.reward.faults import excess_faults, reward_metrics
from mrl.reward.resources import Resources
from mrl.types import Sample, by_group

BATCH_SAMPLES = 4096


def score_file(config: ScoreConfig, source: str, output: Path) -> str | None:
    """Writes the rows in order with their rewards. The leader returns a summary; other ranks serve its models."""
    layouts = reward_layouts({"rewards": config.rewards})
    check_ranks(layouts)
    with ExitStack() as cleanup:
        job = _Job(config, source, output, cleanup) if is_leader() else None
        if layouts:
            from mrl.parallel.conductor import Conductor
            from mrl.parallel.world import join_world

            conductor = cleanup.enter_context(closing(Conductor(join_world())))
            conductor.lead(lambda: job.pool.load(conductor) if job else None)
            conductor.lead(lambda: job.score() if job else None)
            conductor.world.leave()
        elif job:
            job.score()
        return job.write() if job else None


class _Job:
    @lasting_objects()
    def __init__(self, config: ScoreConfig, source: str, output: Path, cleanup: ExitStack) -> None:
        self.table = read_table(Source(path=source))
        self.table.require("response", "Add the responses to score under that name")
        problems = find_problems(self.table, config.data)
        responses = Dataset(self.table, config.data).each(lambda _, row: as_string(row.get("response"), "'response'"))
        self.output = cleanup.enter_context(closing(JsonLinesOutput(output, source)))
        logs = Path(cleanup.enter_context(TemporaryDirectory(prefix="mrl-")))
        self.pool = cleanup.enter_context(closing(RewardPool(config, logs)))
        self.reward = self.pool.combine(config.rewards)
        self.reward.check(problems)
        self.reward.check_fit(problems, responses)
        self.samples = _samples(problems, responses, self.reward, self.pool.resources)

    def score(self) -> None:
        for batch in _whole_groups(self.samples):
            self.reward.score(batch)

    def write(self) -> str:
        self.output.write(
            s.row | {"reward": s.reward, "reward_parts": s.reward_parts, "reward_details": s.reward_details}
            for s in self.samples
        )
        if problem := excess_faults(self.reward, self.samples, of_answers=False):
            raise UserError(f"{problem}. {self.output.path} has every row, with a null reward where there is none")
        rewards = [sample.reward for sample in self.samples if sample.reward is not None]
        counts = {name.partition("/")[2]: n for name, n in reward_metrics(self.reward, self.samples).items() if n}
        incidents = "".join(f"; {name}: {count}" for name, count in counts.items() if "/" in name)
        scored = f"{len(rewards)} of {len(self.samples)} rows"
        return f"Scored {scored} into {self.output.path}; mean reward {fmean(rewards):.4f}{incidents}"


def _whole_groups(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    for group in by_group(samples):
        if batch and len(batch) + len(group) > BATCH_SAMPLES:
            yield batch
            batch = []
        batch += [samples[index] for index in group]
    yield batch


class NoTokens(list[int]):
    """Stands for token ids when the config names no model, and tells a reward that asks for them."""

    def _refuse(self, *_: Any) -> Any:
        raise UserError("a reward reads token ids, but the config has no tokenizer; add model.path")

    __len__ = __iter__ = __getitem__ = __contains__ = count = _refuse

    def copy(self) -> "NoTokens":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return NoTokens, ()


def _samples(problems: Problems, responses: list[str], reward: CombinedReward, resources: Resources) -> list[Sample]:
    prompt_ids: list[list[int]] = [NoTokens()] * len(responses)
    response_ids = prompt_ids
    kinds = {part.entry.type for part in reward.parts if part.reward.reads_tokens}
    if kinds and (tokenizer := resources.policy_tokenizer):
        response_ids = encode_all(tokenizer, responses, add_special_tokens=False, split_special_tokens=True)
        if kinds & {"python", "remote"}:  # the others must work with a tokenizer that has no chat template
            prompt_ids = [prompt.ids for prompt in ChatFormat(tokenizer, resources.config.data).encode(problems)]
    groups: dict[str, int] = {}
    return [
        Sample(
            prompt=prompt,
            response=responses[i],
            answer=problems.answers[i],
            row=problems.table.rows[i],
            group=groups.setdefault(repr(prompt), len(groups)),
            prompt_ids=prompt_ids[i],
            response_ids=response_ids[i],
        )
        for i, prompt in enumerate(problems.prompts)
    ]
