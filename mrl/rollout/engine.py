"""What the trainer asks of an engine."""

from collections.abc import Sequence
from typing import Protocol

from mrl.types import Completion, Request, Sampling


class Engine(Protocol):
    """Every method is collective: all ranks call it alike and get the same result."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """A completion for each seed of each request."""

    def publish(self, version: int) -> None:
        """Makes the model's present weights the ones that generate."""
