"""The `python` reward: a function of the user's, plain or async."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mrl.config.rewards import PythonReward
from mrl.errors import UserError, suggest
from mrl.reward.base import Reward
from mrl.types import Sample


class Python(Reward):
    def __init__(self, config: PythonReward) -> None:
        super().__init__()
        self.target = config.function
        self.function = _find_function(config.function)
        self.runner = asyncio.Runner()  # one loop for the whole run, so that clients and locks outlive a step

    def score(self, samples: Sequence[Sample]) -> list[float | None]:
        return (
            self.runner.run(self._score_all(samples)) if _is_async(self.function) else list(map(self._score, samples))
        )

    async def _score_all(self, samples: Sequence[Sample]) -> list[float | None]:
        async def score(sample: Sample) -> float | None:
            try:
                return self._as_score(await self.function(_private(sample)))
            except Exception as error:
                raise self._failure(error) from None

        return await asyncio.gather(*map(score, samples))

    def _score(self, sample: Sample) -> float | None:
        try:
            return self._as_score(self.function(_private(sample)))
        except Exception as error:
            raise self._failure(error) from None

    def _as_score(self, value: Any) -> float | None:
        if value is not None and not hasattr(value, "__float__"):
            raise UserError(f"the reward {self.target} returned {value!r:.80}; it must return a number")
        return float(value) if value is not None and math.isfinite(value) else None

    def _failure(self, error: Exception) -> UserError:
        return error if isinstance(error, UserError) else UserError(f"the reward {self.target} raised {_locate(error)}")

    def close(self) -> None:
        self.runner.close()


def _private(sample: Sample) -> Sample:
    """A function that edits its argument must not change what is trained."""
    twin = copy.copy(sample)
    for name, value in vars(sample).items():
        setattr(twin, name, copy.copy(value))
    return twin


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))


def _locate(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
    trail = "".join(traceback.format_list([frame for frame in frames if frame.filename != __file__]))
    return f"{type(error).__name__}: {error}\n{trail}".rstrip()


def _find_function(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"the reward file {source} does not exist; check the path in `function`")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise UserError(f"cannot import the reward {target}: {_locate(error)}") from None
    functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("__")]
    if name not in functions:
        raise UserError(f"{source} has no function '{name}'; {suggest(name, functions)}")
    try:
        inspect.signature(getattr(module, name)).bind(None)
    except TypeError:
        raise UserError(f"the reward {target} must take one argument: def {name}(sample) -> float") from None
    return getattr(module, name)


@cache
def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # for the file's own imports of its neighbours
    spec = importlib.util.spec_from_file_location(f"mrl_reward_{len(sys.modules)}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
