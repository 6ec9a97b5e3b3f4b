"""What every kind of reward provides."""

from collections import Counter
from collections.abc import Sequence

from mrl.data.columns import Problems
from mrl.types import Sample


class Reward:
    def __init__(self) -> None:
        # What went wrong with answers since it was last read, such as time-outs.
        self.incidents: Counter[str] = Counter()

    def check(self, problems: Problems) -> None:
        """Refuses, before any weights load, a row that could never be scored."""

    def score(self, samples: Sequence[Sample]) -> list[float | None]:
        """Whatever an answer can cause gets the lowest score. None means that the machinery failed."""
        raise NotImplementedError

    def close(self) -> None:
        pass
