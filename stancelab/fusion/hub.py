"""Find a saved model on disk or on the Hugging Face hub, and read the licences of its base models."""

import re
from pathlib import Path

from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike

UNKNOWN_LICENSE = "unknown"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PATH_PREFIX = re.compile(r"[/\\~.]|[A-Za-z]:[/\\]")


def is_hub_id(source: PathLike) -> bool:
    """Return whether `source` is a string `OWNER/NAME`, and there is no local directory `OWNER`."""
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not Path(source).parent.exists()


def is_local_path(model: str) -> bool:
    """Return whether the name of a `model` is a path, on this machine or on a server's."""
    return bool(_PATH_PREFIX.match(model)) or Path(model).exists()


def download_files(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the files of a hub repository that match `patterns`, and return their directory in the hub's cache."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises its own types, and its transport's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{hub_id} is neither a local directory nor a model that downloads from the Hugging Face hub: {reason}"
        ) from None


def read_license(source: str) -> str:
    """Return the licence in the model card of a directory or of a hub `ID@REVISION`, or `UNKNOWN_LICENSE`."""
    from huggingface_hub import hf_hub_download, metadata_load

    hub_id, _, revision = source.partition("@")
    try:
        is_local = Path(source).is_dir()
        card = Path(source, "README.md") if is_local else hf_hub_download(hub_id, "README.md", revision=revision)
        metadata = metadata_load(card) or {}
    except Exception:  # A card that is missing, unreachable or malformed must not prevent an export.
        return UNKNOWN_LICENSE
    names = metadata.get("license_name") or metadata.get("license") or UNKNOWN_LICENSE
    return ", ".join(map(str, names)) if isinstance(names, list) else str(names)
