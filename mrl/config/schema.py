"""Every option and its default. docs/configuration.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from mrl.config.algorithm import Algorithm, Critic, Optim
from mrl.config.algorithm_checks import check_algorithm
from mrl.config.environment import Environment
from mrl.config.model import Embedded, Model, ModelOptions, Parallel
from mrl.config.model_rewards import GenRMReward
from mrl.config.rewards import AnyReward, Rewards, RewardWorkers
from mrl.config.section import Section, Share, Text, Url
from mrl.config.sglang import SGLang
from mrl.config.supervised import (
    SUPERVISED_LR,
    UNUSED_SECTIONS,
    GenRMTraining,
    PRMTraining,
    Supervised,
    TaskName,
    check_task,
)

# Short of the four hours after which gloo and NCCL give up without a stack.
LONGEST_STALL_SECONDS = 3 * 3600


class Reference(Section):
    path: Text | None = None
    parallel: Parallel | None = None


class Source(Section):
    path: Text
    subset: Text | None = None
    split: Text | None = None
    limit: PositiveInt | None = None


class EvalSet(Source):
    """Where a key is not given, the set follows `data`, `rollout` and `rewards`."""

    prompt_key: Text | None = None
    answer_key: Text | None = None
    samples: PositiveInt = 1
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_k: NonNegativeInt | None = None
    top_p: Share | None = None
    rewards: Rewards | None = None
    pass_score: float = 1.0

    @property
    def drawing(self) -> dict[str, Any]:
        return self.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p"})


def _path_as_source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


def _lone_set_as_named(value: Any) -> Any:
    is_lone = isinstance(value, str) or (isinstance(value, dict) and "path" in value)
    return {"test": value} if is_lone else value or {}


EvalSets = Annotated[
    dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Annotated[EvalSet, BeforeValidator(_path_as_source)]],
    BeforeValidator(_lone_set_as_named),
]


class Data(Section):
    train: Annotated[Source, BeforeValidator(_path_as_source)] | None = None
    eval: EvalSets = {}
    prompt_key: Text = "prompt"
    answer_key: Text | None = None
    source_key: Text = "data_source"
    prompt_template: Text | None = None
    system_prompt: Text | None = None
    chat_template: Text = "model"
    chat_template_args: dict[str, bool | int | float | str] = {}
    max_prompt_tokens: PositiveInt | None = None
    shuffle: bool = True


class Fire(Section):
    temperature: PositiveFloat = 30.0
    top_k: PositiveInt = 16
    correction: Literal["none", "truncated"] = "none"


class Rollout(Section):
    engine: Literal["embedded", "sglang"] = "embedded"
    prompts_per_step: PositiveInt = 8
    group_size: PositiveInt = 8
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    top_k: NonNegativeInt | None = None
    top_p: Share = 1.0
    stop_token_ids: list[NonNegativeInt] = []
    stop_strings: list[Text] = []
    step_separator: Text = "\n\n"
    fire: Fire | None = None
    environment: Environment | None = None
    max_staleness: NonNegativeInt = 0
    embedded: Embedded = Embedded()
    sglang: SGLang = SGLang()

    @model_validator(mode="after")
    def refuse_options_without_effect(self) -> Self:
        unused = "sglang" if self.engine == "embedded" else "embedded"
        if getattr(self, unused) != type(self).model_fields[unused].default:
            raise ValueError(f"{unused} has no effect while engine is {self.engine}; set rollout.engine={unused}")
        if self.max_staleness and (self.engine != "sglang" or self.sglang.is_colocated):
            raise ValueError(
                "max_staleness needs engines that generate while the trainer trains; "
                "set rollout.engine=sglang and rollout.sglang.placement=separate"
            )
        return self


class Run(Section):
    dir: Text
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: NonNegativeInt = 0
    eval_every: PositiveInt | None = None
    save_every: PositiveInt | None = 50
    keep_checkpoints: PositiveInt = 2
    samples_per_step: NonNegativeInt = 256
    stall_seconds: Annotated[float, Field(ge=1, le=LONGEST_STALL_SECONDS)] = 1800.0
    check_memory: bool = True


class Tracking(Section):
    enabled: bool = True
    uri: Url | None = None
    experiment: Text = "mrl"

    @model_validator(mode="after")
    def refuse_options_without_effect(self) -> Self:
        if not self.enabled:
            self.refuse_changed(["uri", "experiment"], "while tracking.enabled is false")
        return self


class ScoreConfig(Section):
    """What `mrl score` needs. Any RL config is one."""

    task: TaskName = "rl"
    model: ModelOptions = ModelOptions()
    parallel: Parallel = Parallel()
    reference: Reference = Reference()
    critic: Critic = Critic()
    data: Data = Data()
    rollout: Rollout = Rollout()
    rewards: Rewards
    reward_workers: RewardWorkers = RewardWorkers()
    algorithm: Algorithm = Algorithm()
    supervised: Supervised = Supervised()
    prm: PRMTraining = PRMTraining()
    genrm: GenRMTraining = GenRMTraining()
    optim: Optim = Optim()
    run: Run | None = None
    tracking: Tracking = Tracking()

    def reward_lists(self) -> dict[str, Rewards]:
        """By their key in the config."""
        own = {f"data.eval.{name}.rewards": s.rewards for name, s in self.data.eval.items() if s.rewards}
        return {"rewards": self.rewards} | own

    @model_validator(mode="after")
    def refuse_unused_cuts(self) -> Self:
        rollout, entries = self.rollout, [entry for entries in self.reward_lists().values() for entry in entries]
        if environment := rollout.environment:
            rollout.refuse_changed(["step_separator"], "in episodes, whose steps are their turns")
            for entry in entries:
                entry.refuse_changed(["separator"] * (entry.type == "prm"), "in episodes, whose steps are their turns")
            limits = [rollout.max_new_tokens, *(each.max_new_tokens or 0 for each in self.data.eval.values())]
            if (environment.turn_tokens or 0) >= max(limits):
                raise ValueError("rollout.environment.turn_tokens is no less than max_new_tokens; lower or remove it")
        elif not self.algorithm.uses_steps and not any(entry.gives_steps for entry in entries):
            rollout.refuse_changed(["step_separator"], "while no reward or algorithm uses steps")
        return self

    @model_validator(mode="after")
    def refuse_rewards_of_no_environment(self) -> Self:
        for key, entries in self.reward_lists().items():
            if not self.rollout.environment and any(entry.type == "environment" for entry in entries):
                raise ValueError(
                    f"{key} has an entry of type environment, but there is no rollout.environment; add one"
                )
        return self

    @model_validator(mode="after")
    def refuse_engines_on_the_same_gpus(self) -> Self:
        judges = (e for entries in self.reward_lists().values() for e in entries if isinstance(e, GenRMReward))
        fleets = {repr((judge.model, judge.sglang)): judge.sglang for judge in judges} | {"": self.rollout.sglang}
        if (
            sum(fleet.placement == "separate" and not (fleet.ray_address or fleet.urls) for fleet in fleets.values())
            > 1
        ):
            raise ValueError(
                "two sets of SGLang engines have placement: separate, and each would take the GPUs that the trainer "
                "leaves free; colocate one, or give it a ray_address or a url"
            )
        return self


class AnyConfig(ScoreConfig):
    """For commands that only look at what a config names. A supervised one has no rewards."""

    rewards: list[AnyReward] = []


class Config(AnyConfig):
    model: Model
    run: Run

    @model_validator(mode="before")
    @classmethod
    def start_from_the_tasks_rate(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("task", "rl") != "rl" and isinstance(values.get("optim", {}), dict):
            return values | {"optim": {"lr": SUPERVISED_LR} | values.get("optim", {})}
        return values

    @model_serializer(mode="wrap")
    def leave_out_other_tasks(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key not in UNUSED_SECTIONS[self.task]}

    @model_validator(mode="after")
    def refuse_options_without_effect(self) -> Self:
        algorithm = self.algorithm
        if self.data.train is None:
            raise ValueError("data.train is missing; give it a file or a Hub dataset")
        check_task(self)
        if self.task == "rl" and not self.rewards:
            raise ValueError("rewards is missing; give it at least 1 entry, or name a supervised task")
        if algorithm.kl_coef == 0 and self.reference != Reference():
            raise ValueError("reference has no effect while algorithm.kl_coef is 0; set that or remove reference")
        if self.run.eval_every and not (self.data.eval or self.supervised.held_out):
            raise ValueError("run.eval_every has no effect without data.eval; add a held-out set or set it to null")
        check_algorithm(self)
        return self
