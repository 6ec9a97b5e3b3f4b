"""One rank's models, engine and outputs, and the verbs that the loop applies to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mrl.config.schema import Config
from mrl.models.architecture import Architecture
from mrl.models.export import export_hf
from mrl.models.hub import load_tokenizer
from mrl.models.sharded import ShardedModel
from mrl.parallel.world import World
from mrl.reward.combined import CombinedReward
from mrl.rollout.embedded import EmbeddedEngine
from mrl.train.evaluate import evaluate
from mrl.train.learner import Learner
from mrl.train.preflight import Job, Task
from mrl.train.reporter import Reporter
from mrl.train.sampler import Sampler
from mrl.train.stopwatch import Stopwatch
from mrl.types import Metrics, Sample


@dataclass(frozen=True)
class _Briefing:
    """What the leader tells the other ranks of its job."""

    policy: Architecture
    reference: Architecture | None
    train: Task
    evals: dict[str, Task]
    steps: range
    checkpoint: Path | None


def _brief(job: Job) -> _Briefing:
    def outline(task: Task) -> Task:
        return replace(task, prompts=[], reward=CombinedReward({}))

    steps = range(job.run_dir.start.step + 1, job.stream.last_step + 1)
    evals = {name: outline(task) for name, task in job.evals.items()}
    return _Briefing(job.policy, job.reference, outline(job.train), evals, steps, job.run_dir.checkpoint)


class Session:
    """Every method is collective. The leader passes its reporter, and the other ranks None."""

    def __init__(self, config: Config, world: World, reporter: Reporter | None) -> None:
        self.config, self.world, self.reporter = config, world, reporter
        briefing = world.from_leader(lambda: _brief(self._leader.job))
        self.tasks = reporter.job if reporter else briefing
        self.steps = briefing.steps
        self.tokenizer = load_tokenizer(config.model.path)
        self.policy = ShardedModel(briefing.policy, config.model, config.parallel, world)
        if reporter:
            reporter.introduce(self._describe_machine())
        self.learner = Learner(
            config, self.policy, self._reference(briefing), briefing.train.sampling.logprob_temperature
        )
        if briefing.checkpoint:
            self.learner.optimizer.load(briefing.checkpoint)
        self.engine = EmbeddedEngine(self.policy, self.tokenizer, config.rollout.embedded)
        self.engine.publish(self.steps.start - 1)
        self.sampler = Sampler(world, self.engine, self.tokenizer, config.run.seed)

    @property
    def _leader(self) -> Reporter:
        assert self.reporter
        return self.reporter

    def _reference(self, briefing: _Briefing) -> ShardedModel | None:
        if briefing.reference is None:
            return None
        layout = self.config.reference.parallel or self.config.parallel
        return ShardedModel(briefing.reference, self.config.model, layout, self.world)

    def _describe_machine(self) -> str:
        groups, dtype = self.policy.groups, str(self.policy.dtype).removeprefix("torch.")
        layout = f"TP{groups.tp.size()} x PP{groups.pp.size()} x DP{groups.dp.size()}"
        return f"{self.world.device.type} ({layout}, {'fp8' if self.policy.gpt.config.fp8 else dtype})"

    def sample(self, step: int, watch: Stopwatch) -> tuple[list[Sample], Metrics]:
        return self.sampler.sample(self.tasks.train, lambda: self._leader.job.stream.batch(step), step, watch)

    def report(self, step: int, samples: Sequence[Sample], metrics: Metrics, watch: Stopwatch) -> None:
        if self.reporter:
            generated = sum(len(sample.response_ids) for sample in samples)
            tokens = generated + sum(len(sample.prompt_ids) for sample in samples)
            rates = {
                "tokens_per_second": tokens / watch.seconds["step_seconds"],
                "generated_tokens_per_second": generated / watch.seconds["generate_seconds"],
            }
            self.reporter.step(step, {**metrics, **watch.seconds, **rates}, samples)

    def evaluate(self, step: int) -> None:
        for name, task in self.tasks.evals.items():
            metrics = evaluate(self.sampler, name, task, self.config.data.eval[name].pass_score)
            if self.reporter:
                self.reporter.evaluation(step, name, metrics)

    def save(self, step: int) -> None:
        folder = self.world.from_leader(lambda: self._leader.run_dir.begin(f"checkpoints/step-{step:08d}"))
        self.learner.optimizer.save(folder)
        self.world.barrier()
        if reporter := self.reporter:
            reporter.run_dir.commit_checkpoint(folder, reporter.job.stream.after(step), reporter.tracker.run_id)

    def export(self, step: int) -> None:
        folder = self.world.from_leader(lambda: self._leader.run_dir.begin("hf"))
        export_hf(self.policy, self.tokenizer, folder)
        if self.reporter:
            self.reporter.run_dir.commit_export(folder, step)
