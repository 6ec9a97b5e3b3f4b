"""What the trainer asks of an engine."""

from collections.abc import Sequence
from concurrent.futures import Future

from mrl.types import Completion, Metrics, Request, Sampling

# A completion for each seed of a request.
Pending = Future[list[Completion]]


class Engine:
    """All ranks call `publish`, `submit`, `wait` and `release_memory` alike. Only the leader holds futures."""

    works_in_background = False

    def publish(self, version: int) -> None:
        """Makes the model's present weights the ones that generate, for requests in flight too."""
        raise NotImplementedError

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Pending]:
        raise NotImplementedError

    def wait(self, futures: Sequence[Pending], count: int) -> None:
        """Returns once that many are done."""

    def release_memory(self) -> None:
        """Hands GPUs that it shares back to the trainer, until the next `publish`."""

    def metrics(self) -> Metrics:
        return {}

    def close(self) -> None:
        pass
