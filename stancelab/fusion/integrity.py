"""Detect damaged weights and changed encoder files. Importing this module does not import torch."""

import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from stancelab.utils.errors import InputError
from stancelab.utils.parallel import get_worker_count, map_ahead

CHECKSUM_CHUNK_SIZE = 1 << 22
ENCODER_FILE_PATTERNS = (
    *("config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "*.model", "*.codes"),
)
"""The files that transformers needs besides the weights."""


def compute_file_checksum(path: Path) -> str:
    """Return the CRC-32 of the CRC-32s of the file's chunks, which threads compute in parallel."""

    def compute_chunk_checksum(offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return zlib.crc32(file.read(CHECKSUM_CHUNK_SIZE)).to_bytes(4)

    offsets = range(0, path.stat().st_size, CHECKSUM_CHUNK_SIZE)
    return f"{zlib.crc32(b''.join(map_ahead(compute_chunk_checksum, offsets, get_worker_count()))):08x}"


def check_file(path: Path, checksum: str) -> None:
    """Raise an `InputError` if `path` cannot be read, or no longer has this `checksum`."""
    try:
        actual = compute_file_checksum(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if actual != checksum:
        raise InputError(f"{path} is damaged: its checksum is {actual}, and {checksum} was recorded.")


def check_weights(path: Path, checksum: str | None) -> None:
    """Raise an `InputError` if the weights are damaged. Without a `checksum`, only impossible values are detected."""
    if not path.is_file():
        raise InputError(f"Cannot read the weights {path}: there is no such file.")
    if checksum:
        check_file(path, checksum)
        return
    try:
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                values = file.get_tensor(name)
                # A stack of probes has three dimensions, and is zero if its view gets no weight.
                if name.endswith(".weight") and values.ndim != 3 and not values.any():
                    raise InputError(f"{path} is damaged: every value of the tensor {name} is zero.")
                if not np.isfinite(values).all():
                    raise InputError(f"{path} is damaged: the tensor {name} has values that are not finite.")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights {path}: {error}.") from None


def compute_encoder_checksums(source: str) -> dict[str, str]:
    """Return the checksum of each vocabulary and config file of a directory, or of a downloaded hub `ID@REVISION`."""
    directory = Path(source).expanduser()
    if not directory.is_dir():
        from huggingface_hub import try_to_load_from_cache

        hub_id, _, revision = source.partition("@")
        if not isinstance(config_path := try_to_load_from_cache(hub_id, "config.json", revision=revision or None), str):
            return {}
        directory = Path(config_path).parent
    paths = {path for pattern in ENCODER_FILE_PATTERNS for path in directory.glob(pattern) if path.is_file()}
    return {path.name: compute_file_checksum(path) for path in sorted(paths)}


def find_changed_encoder_files(source: str, checksums: dict[str, str]) -> list[str]:
    """Return the names of the files of `source` that differ from `checksums`.

    A file that is absent on one side counts only in a local directory, since hub files are downloaded on demand.
    """
    actual = compute_encoder_checksums(source)
    names = actual.keys() | checksums.keys() if Path(source).is_dir() else actual.keys() & checksums.keys()
    return sorted(name for name in names if actual.get(name) != checksums.get(name))
