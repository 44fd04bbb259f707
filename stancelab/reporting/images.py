"""Find the images of a leaderboard's posts, even after their directory has moved, and embed them in the report."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stancelab.data.images import ImageError, compute_image_digests, load_data_url, map_paths
from stancelab.runs.run import Run

logger = logging.getLogger(__name__)

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 96, 1280
PIXEL_BUDGET = 250_000_000
"""The number of pixels that the default size gives all images together if they are square."""
JPEG_QUALITY = 65


class EmbeddedImages(NamedTuple):
    """The data URL of each image by its digest, the limit on their longest side, and how many were not found."""

    urls: dict[str, str]
    max_size: int
    missing_count: int


def embed_images(runs: Sequence[Run], max_size: int | None = None) -> EmbeddedImages:
    """Encode the images of `runs`, which have the same rows. By default, the more images there are, the smaller."""
    paths, image_count = find_image_paths(runs), len(_list_images(runs[0]))
    budget_size = math.isqrt(PIXEL_BUDGET // max(1, image_count))
    size = max_size or min(MAX_IMAGE_SIZE, max(MIN_IMAGE_SIZE, budget_size))

    def encode_image(path: str) -> str:
        try:
            return load_data_url(path, size, quality=JPEG_QUALITY)
        except ImageError:
            return ""

    urls_by_path = map_paths("Embedding images", encode_image, paths.values())
    urls = {digest: urls_by_path[path] for digest, path in paths.items() if urls_by_path[path]}
    if missing_count := image_count - len(urls):
        logger.warning(f"Omitting {missing_count:,} image(s) that were deleted, changed or moved apart from the runs.")
    return EmbeddedImages(urls, size, missing_count)


def find_image_paths(runs: Sequence[Run]) -> dict[str, str]:
    """Return the current path of each image of `runs` that is unchanged, by its digest."""
    paths: dict[str, str] = {}
    for run in runs:
        pending = {digest: Path(path) for digest, path in _list_images(run).items() if digest not in paths}
        for candidates in _list_candidate_paths(pending, run.directory):
            candidates = {digest: path for digest, path in candidates.items() if digest not in paths}
            digests = compute_image_digests(candidates.values())
            paths |= {digest: path for digest, path in candidates.items() if digests[path] == digest}
            if pending.keys() <= paths.keys():
                break
    return paths


def _list_images(run: Run) -> dict[str, str]:
    return {digest: path for digest, path in zip(run.rows["image_digest"], run.rows["image"], strict=True) if path}


def _list_candidate_paths(paths: dict[str, Path], run_directory: Path) -> Iterator[dict[str, str]]:
    """Yield the recorded `paths`, and then their ends under each ancestor of the run and the working directory."""
    yield {digest: str(path) for digest, path in paths.items()}
    directories = {path.parent for path in paths.values()}
    for root in dict.fromkeys([*run_directory.resolve().parents, Path.cwd()]):
        for start in range(1, max(len(directory.parts) for directory in directories) + 1):
            moved = {old: new for old in directories if (new := root.joinpath(*old.parts[start:])).is_dir()}
            if moved:
                yield {
                    digest: str(moved[path.parent] / path.name)
                    for digest, path in paths.items()
                    if path.parent in moved
                }
