"""Upgrade what earlier versions stored to the current format, in memory. No other module knows an earlier format."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from stancelab.data.identity import normalize_target, normalize_text
from stancelab.utils.files import compute_digest

type Json = dict[str, Any]

FORMAT_1_MAX_IMAGE_SIZE = 1024
"""Format 1 models were trained on images that were downscaled to this size before the encoder's own resizing."""


def upgrade_unit(unit: Json) -> Json:
    """Upgrade a unit's result from format 1."""
    return unit | {"shape": unit["shape"] | {"max_image_size": FORMAT_1_MAX_IMAGE_SIZE}}


def upgrade_run(record: Json) -> Json:
    """Upgrade a run record from format 1."""
    if "units" not in record:
        return record
    # Version 0.1.0 trained in float32, and its models read every column of `use`. It recorded neither.
    return record | {
        "settings": {"mixed_precision": False} | record["settings"],
        "units": [
            upgrade_unit({"reads": record["use"]} | unit | {"shape": {"columns": record["use"]} | unit["shape"]})
            for unit in record["units"]
        ],
    }


def upgrade_ablation(record: Json) -> Json:
    """Upgrade an ablation record from format 1, which has the same keys."""
    return record


def has_explicit_groups(rows: pd.DataFrame) -> bool:
    """Return whether the test `rows` of a format 1 run came from a table with groups, which its key did not cover."""
    return bool(rows["unit"].str.startswith("group ").any())


def upgrade_seen_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add a null `label`, which format 1 did not store, and the `split` that version 0.1.0 did not: any may be dev."""
    return rows.assign(**{name: value for name, value in (("split", "dev"), ("label", None)) if name not in rows})


def upgrade_test_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `is_leaked`, which format 1 did not store."""
    return rows if "is_leaked" in rows else rows.assign(is_leaked=False)


def list_format_1_post_digests(
    seen_rows: pd.DataFrame, rows: pd.DataFrame, run_targets: Iterable[str]
) -> Iterator[list[str]]:
    """If `seen_rows` has format 1, yield each list of digests under which it may have stored `rows`.

    Those digests ignore only the text's case and spacing, so each plausible form of a text and a target is tried.
    """
    if seen_rows.empty or seen_rows["label"].notna().any():
        return
    texts = [" ".join(text.split()).casefold() for text in rows["text"].tolist()]
    text_forms = (
        texts,
        [f"'{text}" for text in texts],
        [re.sub(r"^(?:'|rt @\w+: )+", "", text) for text in texts],
        [normalize_text(text) for text in texts],
    )
    spellings: dict[str, list[str]] = {}
    for target in dict.fromkeys([*run_targets, *rows["target"].unique()]):
        spellings.setdefault(normalize_target(target), []).append(target)
    row_spellings = rows["target"].map({target: spellings[normalize_target(target)] for target in set(rows["target"])})
    for index in range(max(map(len, spellings.values()), default=0)):
        targets = [options[index % len(options)] for options in row_spellings]
        for forms in text_forms:
            yield [compute_digest(post) for post in zip(forms, rows["image_digest"].tolist(), targets, strict=True)]
