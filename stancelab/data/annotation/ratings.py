"""Validate a filled sheet against its design and its table."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from stancelab.data.annotation.design import SampleDesign
from stancelab.data.annotation.sheet import read_sheet
from stancelab.data.codebook import Codebook, normalize_label
from stancelab.data.identity import normalize_text
from stancelab.data.posts import Posts
from stancelab.utils.errors import InputError, format_list, format_unknown_name

logger = logging.getLogger(__name__)


class FilledSheet(NamedTuple):
    """A rater's sheet.

    Attributes:
        path: Its file.
        designs: The samples that its labelled rows belong to.
        ratings: The `label` and the `note` of each post that has either, by the post's digest.
    """

    path: Path
    designs: list[SampleDesign]
    ratings: pd.DataFrame


def read_filled_sheet(
    path: Path, posts: Posts, digests: pd.Series, read_design: Callable[[str], SampleDesign], skip_bad: bool
) -> FilledSheet:
    """Read the sheet `path`, and raise an `InputError` that names the rows which cannot be imported.

    Args:
        path: The sheet.
        posts: The table to import it into.
        digests: The `compute_unit_digests` of `posts`.
        read_design: Returns the design that has an ID.
        skip_bad: Whether to drop the rows whose posts the table lacks, provided that it has some of the others.
    """
    sheet = read_sheet(path)
    if not sheet["label"].any():
        logger.warning(f"{path} has no label.")
        return FilledSheet(path, [], sheet[["label", "note"]][:0])
    designs = [read_design(design_id) for design_id in sheet["design"].unique()]
    items = {(design.id, position): post for design in designs for position, post in enumerate(design.drawn_posts, 1)}
    sheet["post"] = [items.get(item) for item in zip(sheet["design"], sheet["position"], strict=True)]
    texts = posts.rows["text"].set_axis(digests)[~digests.duplicated().to_numpy()]
    is_filled = (sheet["label"] != "") | (sheet["note"] != "")
    _check_posts_exist(path, sheet[is_filled], posts, texts.index, skip_bad)
    sheet = sheet[sheet["post"].isin(texts.index)]
    _check_alignment(path, sheet, texts)
    sheet = sheet[is_filled[sheet.index]]
    for design in designs:
        codebook, is_in_design = (
            design.codebook if posts.codebook.inferred else posts.codebook,
            sheet["design"] == design.id,
        )
        sheet.loc[is_in_design, "label"] = _parse_labels(path, sheet.loc[is_in_design, "label"], codebook)
    labelled = sheet[sheet["label"] != ""].drop_duplicates(["post", "label"])
    if row_numbers := labelled.index[labelled.duplicated("post", keep=False)].tolist():
        raise InputError(f"Row {format_list(row_numbers)} of {path} give(s) one post different labels. Keep one.")
    ratings = sheet.sort_values("label", ascending=False).drop_duplicates("post").set_index("post")
    return FilledSheet(path, designs, ratings[["label", "note"]])


def _check_posts_exist(path: Path, sheet: pd.DataFrame, posts: Posts, digests: pd.Index, skip_bad: bool) -> None:
    row_numbers = sheet.index[~sheet["post"].isin(digests)].tolist()
    if len(row_numbers) == len(sheet):
        raise InputError(
            f"{path} was drawn from another table: {posts.name} has none of its posts with the same text, image, "
            "context and target. Give the table, and the options for reading it, that `sample` had."
        )
    if row_numbers:
        message = (
            f"{len(row_numbers):,} post(s) of {path} are not in {posts.name}, or were edited there: "
            f"row {format_list(row_numbers)} of the sheet."
        )
        if not skip_bad:
            raise InputError(f"{message} If it is the right table, pass --skip-bad to import the others.")
        logger.warning(f"{message} They are skipped.")


def _check_alignment(path: Path, sheet: pd.DataFrame, texts: pd.Series) -> None:
    """Reject a sheet in which a row has another row's text. Any other change of a text is harmless."""
    actual_texts, expected_texts = sheet["text"].map(normalize_text), sheet["post"].map(texts).map(normalize_text)
    is_misplaced = (actual_texts != expected_texts) & (actual_texts != "") & actual_texts.isin(expected_texts)
    if row_numbers := sheet.index[is_misplaced].tolist():
        raise InputError(
            f"In row {format_list(row_numbers)} of {path}, the text belongs to another item, as when only some "
            "columns are sorted. Undo that, or sort the other columns likewise."
        )


def _parse_labels(path: Path, cells: pd.Series, codebook: Codebook) -> pd.Series:
    labels = cells.map(lambda cell: cell and codebook.spellings.get(normalize_label(cell)))
    if len(invalid_cells := cells[labels.isna()]):
        errors = [
            f"Row {format_list(index.tolist())} of {path}: " + format_unknown_name("label", cell[:50], codebook.names)
            for cell, index in invalid_cells.groupby(invalid_cells, sort=False).groups.items()
        ]
        raise InputError(format_list(errors, 20, "\n"))
    return labels
