import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from mrl.data.sums import write_sums
from mrl.errors import UserError


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a config and sample data to start from."""
    for name in ("config.yaml", "train.jsonl", "test.jsonl"):
        if (directory / name).exists():
            raise UserError(f"{directory / name} already exists; choose another directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_sums(directory)
        (directory / "config.yaml").write_bytes(files(__package__).joinpath("starter.yaml").read_bytes())
    except OSError as error:
        raise UserError(f"cannot write to {directory}: {error.strerror}; choose another directory") from None
    print("Wrote a config and sample data. Train with:")
    print(" ", shlex.join(["mrl", "train", "--config", str(directory / "config.yaml")]))
