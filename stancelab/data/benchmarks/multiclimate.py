"""Read and download MultiClimate (Wang, Zuo, Peng and Plank, 2024): sentences and frames from 100 videos."""

import csv
import os
import re
from pathlib import Path

import pandas as pd

from stancelab.data import images
from stancelab.utils.errors import InputError
from stancelab.utils.files import compute_digest

ARCHIVE_URL = "https://github.com/werywjw/MultiClimate/archive/269910367f12e338ae698282262b035d9f644683.tar.gz"
MEMBER_PATTERN = re.compile(r"dataset/(\w+)/(\1\.csv|\1_frames/\1-\d+\.jpg)")
POST_COUNT = 4209
VIDEO_COUNT = 100
CONTENT_DIGEST = "57e3b2cc9b0019fb02d3de2fca597d22"
"""The digest of every post's ID, text and label. That of the archive would depend on the host's compression."""
TEST_VIDEOS = {"ACCFP", "CCAH", "CCSAD", "CCUIM", "EIB", "EWCC", "GGCC", "SCCC", "TICC", "WICC"}
DEV_VIDEOS = {"CCGFS", "CCIAP", "CICC", "EFCC", "FIJI", "HCCAB", "HRDCC", "HUSNS", "MACC", "SAPFS"}
LABEL_BY_CODE = {"0": "neutral", "1": "support", "2": "oppose"}


def _read_video(transcript_path: Path, base_directory: Path) -> list[dict[str, str]]:
    video = transcript_path.stem
    frame_directory = (transcript_path.parent / f"{video}_frames").relative_to(base_directory)
    with transcript_path.open(encoding="utf-8-sig", newline="") as file:
        # Some files start with a second annotator's column, so the last two columns are read.
        _header, *rows = (row[-2:] for row in csv.reader(file) if row)
    return [
        {
            "id": f"{video}-{frame_number:03d}",
            "text": text.strip(),
            "image": str(frame_directory / f"{video}-{frame_number:03d}.jpg"),
            "target": "climate change",
            "label": LABEL_BY_CODE.get(label.strip(), label),
            "split": "test" if video in TEST_VIDEOS else "dev" if video in DEV_VIDEOS else "train",
            "group": video,
            "context": rows[0][1].strip(),
        }
        for frame_number, (label, text) in enumerate(rows, 1)
    ]


def read_multiclimate(directory: Path) -> tuple[pd.DataFrame, str]:
    """Read a copy of the benchmark's repository, or its `dataset` directory."""
    root = directory / "dataset" if (directory / "dataset").is_dir() else directory
    transcript_paths = sorted(path for path in root.glob("*/*.csv") if path.stem == path.parent.name)
    if not transcript_paths:
        raise InputError(f"{directory} is not MultiClimate: it has no dataset/VIDEO/VIDEO.csv.")
    return pd.DataFrame([post for path in transcript_paths for post in _read_video(path, directory)]), "multiclimate"


def compute_content_digest(table: pd.DataFrame) -> str:
    """Return the digest that `CONTENT_DIGEST` pins."""
    return compute_digest(table[["id", "text", "label"]].to_numpy().tolist())


def _is_valid_copy(directory: Path) -> bool:
    table, _ = read_multiclimate(directory)
    image_paths = (str(directory / path) for path in table["image"])
    return compute_content_digest(table) == CONTENT_DIGEST and not images.find_image_errors(image_paths)


def download_multiclimate() -> Path:
    """Return the directory of the pinned commit, which is downloaded on first use."""
    from stancelab.data.benchmarks.download import download_benchmark

    url = os.environ.get("STANCELAB_MULTICLIMATE_URL") or ARCHIVE_URL
    return download_benchmark("multiclimate", url, MEMBER_PATTERN, POST_COUNT + VIDEO_COUNT, _is_valid_copy)
