"""A Hugging Face checkpoint's tensors, checked against the weight map and read a slice at a time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mrl.errors import UserError
from mrl.models.architecture import Architecture
from mrl.models.hub import model_folder, read_json
from mrl.models.weight_map import EMBEDDING, HEAD, Piece, weight_map

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
TIE_CHECK_ROWS = 64


class SafetensorFiles:
    def __init__(self, arch: Architecture) -> None:
        self.files: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for path in _weight_files(arch.path):
            try:
                with safe_open(path, "pt") as file:
                    found = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path} ({error}); restore it or download it again") from None
            shapes |= found
            self.files |= dict.fromkeys(found, path)
        if arch.tied and HEAD in shapes:
            self._fold_tied_head(arch, shapes)
        _check_shapes(arch, shapes)

    def read(self, piece: Piece, name: str | None = None) -> Tensor:
        # Opened anew each time, so that pages already copied leave the process's memory.
        with safe_open(self.files[name or piece.name], "pt") as file:
            return piece.of_whole(file.get_slice(name or piece.name))

    def _fold_tied_head(self, arch: Architecture, shapes: dict[str, tuple[int, ...]]) -> None:
        rows = Piece(EMBEDDING, 0, 0, 0, min(TIE_CHECK_ROWS, arch.vocab))
        if EMBEDDING in shapes and not self.read(rows).equal(self.read(rows, HEAD)):
            raise UserError(f"{arch.path} sets tie_word_embeddings, yet its {HEAD} differs; set that key to false")
        del shapes[HEAD]


def _weight_files(path: str) -> list[Path]:
    folder = model_folder(path, weights=True)
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))]
    raise UserError(f"the model '{path}' has no {SINGLE_FILE}; load it with transformers and call save_pretrained")


def _check_shapes(arch: Architecture, found: dict[str, tuple[int, ...]]) -> None:
    expected = {name: shape for entry in weight_map(arch).values() for name, shape in entry.shapes.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name) and not name.endswith("rotary_emb.inv_freq"):
            raise UserError(
                f"the weights of {arch.path} do not match its config.json: {name} is {found.get(name, 'missing')} "
                f"and should be {expected.get(name, 'absent')}; check that both come from the same model"
            )
