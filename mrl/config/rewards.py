"""The entries of a `rewards:` list."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from mrl.config.section import Section


class RewardEntry(Section):
    type: str
    weight: float = 1.0
    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")] | None = None

    @property
    def label(self) -> str:
        return self.name or self.type


class MathReward(RewardEntry):
    type: Literal["math"]
    timeout_seconds: PositiveFloat = 5.0


def _names_a_function(target: str) -> str:
    source, _, function = target.rpartition(":")
    if not source or not function.isidentifier():
        raise ValueError(f"expected 'file.py:function' or 'module:function', got '{target}'")
    return target


class PythonReward(RewardEntry):
    type: Literal["python"]
    function: Annotated[str, AfterValidator(_names_a_function)]

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]


AnyReward = Annotated[MathReward | PythonReward, Field(discriminator="type")]
Rewards = Annotated[list[AnyReward], Field(min_length=1)]
