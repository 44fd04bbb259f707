"""Read the five datasets of the TMPT paper (Liang et al., 2024), after the user has hydrated their tweets."""

import logging
from pathlib import Path

import pandas as pd

from stancelab.data.tables import read_table
from stancelab.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

CODEBOOK_BY_LABEL = {"Refute": "mmsd-merger", "Favor": "mmsd-favor"}
DEFAULT_CODEBOOK = "mmsd-support"
COLUMN_BY_HEADER = {
    "tweet_text": "text",
    "tweet_image": "image",
    "stance_target": "target",
    "stance_label": "label",
    "gpt4v_cot_response": "rationale",
    "gpt4v_response": "verdict",
}
HYDRATION_HINT = (
    "Only tweet IDs and labels are public. Fetch each tweet_id from X, or ask the dataset's authors "
    "(github.com/Leon-Francis/Multi-Modal-Stance-Detection), and add the columns tweet_text and tweet_image "
    "(a path relative to the dataset's directory) to each split file."
)


def _find_target_directories(directory: Path) -> list[Path]:
    if (directory / "train.csv").exists():
        return [directory]
    if target_directories := sorted(directory.glob("*/" if directory.name == "in-target" else "in-target/*/")):
        return target_directories
    datasets = [path.parent.name for path in sorted(directory.glob("*/in-target"))]
    hint = f" {directory} contains {format_list(datasets)}." if datasets else ""
    raise InputError(f"mmsd:DIR needs one dataset's directory, or its in-target/TARGET or zero-shot/TARGET.{hint}")


def read_mmsd(directory: Path) -> tuple[pd.DataFrame, str]:
    """Read all in-target splits of a dataset's `directory`, or one `in-target/TARGET` or `zero-shot/TARGET`."""
    target_directories = _find_target_directories(directory)
    table = pd.concat(
        read_table(target_directory / f"{split}.csv", {"tweet_id"}).assign(split=split)
        for target_directory in target_directories
        for split in ("train", "valid", "test")
    )
    table = table.reset_index(drop=True).rename(columns=COLUMN_BY_HEADER)
    if missing_headers := [header for header in ("tweet_text", "tweet_image") if COLUMN_BY_HEADER[header] not in table]:
        raise InputError(
            f"All {len(table):,} rows in {directory} lack {' and '.join(missing_headers)}. {HYDRATION_HINT}"
        )
    is_empty = table[["text", "image"]].fillna("").map(str.strip) == ""
    dataset_directory = target_directories[0].parents[1]
    table["image"] = [str(dataset_directory / path) for path in table["image"].fillna("").str.replace("\\", "/")]
    table["id"] = table["tweet_id"] + "-" + table["image_numero"]
    table["group"] = table["tweet_id"]
    is_incomplete = is_empty.any(axis=1)
    if is_incomplete.any():
        logger.warning(
            f"Of {len(table):,} rows in {directory}, {is_empty['text'].sum():,} lack tweet_text and "
            f"{is_empty['image'].sum():,} lack tweet_image, so {is_incomplete.sum():,} cannot be used. {HYDRATION_HINT}"
        )
        # As empty posts, they are rejected or, with --skip-bad, dropped.
        table.loc[is_incomplete, ["text", "image"]] = ""
    labels = set(table["label"])
    return table, next((name for label, name in CODEBOOK_BY_LABEL.items() if label in labels), DEFAULT_CODEBOOK)
