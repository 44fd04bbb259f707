"""Extract the images that a table holds as bytes, as Hugging Face Datasets stores them."""

import hashlib
from typing import Any

import pandas as pd

from stancelab.data.cells import is_arrow_text
from stancelab.utils.files import get_user_cache_directory, write_atomically


def is_embedded_image(cell: Any) -> bool:
    return isinstance(cell, bytes) or (isinstance(cell, dict) and cell.keys() == {"bytes", "path"})


def _extract_image(cell: Any) -> Any:
    if not is_embedded_image(cell):
        return cell
    content, stored_path = (cell, None) if isinstance(cell, bytes) else (cell["bytes"], cell["path"])
    if not content or not isinstance(content, bytes):
        return stored_path
    path = get_user_cache_directory() / "images" / hashlib.sha256(content).hexdigest()[:32]
    if not path.exists():
        with write_atomically(path, remove_stale=False) as temporary_path:
            temporary_path.write_bytes(content)
    return str(path)


def extract_images(cells: pd.Series) -> pd.Series | None:
    """Save each embedded image in the user's cache, and return `cells` with its path. Return None if there is none."""
    if is_arrow_text(cells) or not any(map(is_embedded_image, values := cells.tolist())):
        return None
    return pd.Series([_extract_image(value) for value in values], cells.index, dtype=object)
