"""Identify a model by its weights, so that different weights under one name get different cache keys."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from stancelab.cache.database import CacheWriteError
from stancelab.cache.store import Cache
from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_digest, compute_file_digest
from stancelab.utils.parallel import map_ahead

MODEL_FILE_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".txt", ".model", ".codes"}
DIRECTORY_KEY_PREFIX = "folder:"
_PINNED_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*@[\w.-]+")


def _get_file_signature(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_directory_digest(directory: Path, cache: Cache) -> str:
    """Return the digest of the model files in `directory`, regardless of its path.

    The digest is stored in `cache`, so the files are read again only after one of them changes.
    """
    paths = sorted(path for path in directory.iterdir() if path.suffix in MODEL_FILE_SUFFIXES and path.is_file())
    key = DIRECTORY_KEY_PREFIX + compute_digest([_get_file_signature(path) for path in paths])
    if (digest := cache.metadata.get_json(key)) is None:
        file_digests = map_ahead(compute_file_digest, paths, lookahead=len(paths))
        digest = compute_digest(list(zip([path.name for path in paths], file_digests, strict=True)))
        with suppress(CacheWriteError):
            cache.metadata.put_json(key, digest)
    return str(digest)


def get_hub_revision(name: str) -> str:
    """Return the commit of the Hugging Face model `name`: the one that is downloaded already, or else the latest."""
    return _download_config(name).parent.name


def read_model_config(model: str) -> dict[str, Any]:
    """Return the `config.json` of `model`, a directory or a Hugging Face ID, without importing transformers."""
    path = directory / "config.json" if (directory := find_model_directory(model)) else _download_config(model)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the config of {model}: {error}") from None


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(name, "config.json")
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub's client raises its own exception types and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is neither a model directory nor a model that can be downloaded: {reason}") from None


def find_model_directory(model: str) -> Path | None:
    """Return `model` as a path if it names a directory, and None otherwise."""
    directory = Path(model).expanduser()
    return directory if directory.is_dir() else None


def compute_model_digest(model: str, cache: Cache) -> str:
    """Return the cache key component for `model`, which is a directory, a Hugging Face ID or `ID@REVISION`."""
    if directory := find_model_directory(model):
        return compute_directory_digest(directory, cache)
    return model if _PINNED_HUB_ID.fullmatch(model) else f"{model}@{get_hub_revision(model)}"


def get_weights_identity(model: str, cache: Cache) -> dict[str, str]:
    """Return the part of an engine's identity that names the weights of `model`, a directory or a Hugging Face ID."""
    if directory := find_model_directory(model):
        return {"weights": compute_directory_digest(directory, cache)}
    return {"model": model, "revision": get_hub_revision(model)}
