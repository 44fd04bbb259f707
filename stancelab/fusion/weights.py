"""Read and write tensors as safetensors, which execute no code when they are loaded."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stancelab.utils.errors import InputError, StancelabError
from stancelab.utils.files import write_atomically


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        with write_atomically(path) as temporary_path:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path, metadata)
    except SafetensorError as error:
        raise StancelabError(f"Cannot write {path}: {error}") from None


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights {path}: {error}") from None
