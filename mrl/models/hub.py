"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import snapshot_download

from mrl.errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
WEIGHT_FILES = ["model*.safetensors"]


def model_folder(path: str, *, weights: bool = False) -> Path:
    """A Hub model's weights are fetched only when asked for, so that its config can be checked first."""
    if os.path.isabs(path):
        folder = Path(path)
    else:
        patterns = SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES
        try:
            folder = Path(snapshot_download(path, allow_patterns=patterns, ignore_patterns=["*/*"]))
        except Exception as error:  # the library and its HTTP client raise many unrelated kinds
            raise UserError(
                f"cannot find the model '{path}' as a folder or on the Hugging Face Hub ({first_line(error)}). "
                "Check its name; a gated model also needs `hf auth login`"
            ) from None
    if not (folder / "config.json").is_file():
        raise UserError(f"cannot find the model '{path}': there is no {folder / 'config.json'}; check the path")
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it or download it again") from None


def load_tokenizer(path: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    folder = model_folder(path)
    fix = "save the tokenizer beside the weights"
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise UserError(f"the model '{path}' has no tokenizer files; {fix}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer of '{path}' ({first_line(error)}); {fix}") from None


def end_token_ids(path: str, tokenizer: "PreTrainedTokenizerBase") -> frozenset[int]:
    """Chat models often name their end of turn in only one of three places."""
    folder = model_folder(path)
    files = [folder / "config.json", folder / "generation_config.json"]
    named = [tokenizer.eos_token_id, *(read_json(file).get("eos_token_id") for file in files if file.exists())]
    return frozenset(i for ids in named for i in (ids if isinstance(ids, list) else [ids]) if i is not None)
