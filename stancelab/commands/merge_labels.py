"""`merge-labels`: import the sheets that raters have filled in."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import pandas as pd

from stancelab.commands.output_table import check_overwrite
from stancelab.data import Codebook, Data, DataOptions, Posts, load
from stancelab.data.annotation import columns
from stancelab.data.annotation.design import SampleDesign, compute_unit_digests
from stancelab.data.annotation.ratings import FilledSheet, read_filled_sheet
from stancelab.data.machine_labels import parse_labels
from stancelab.data.tables import check_output
from stancelab.utils.errors import InputError, format_list
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)


class Disagreement(NamedTuple):
    """A post that people labelled differently.

    Attributes:
        row: Its row number in the input table.
        id: Its ID, if it has one.
        text: Its text.
        ratings: Each rater's label.
        label: Its label in the output, which is None for a tie.
    """

    row: int | str
    id: str
    text: str
    ratings: dict[str, str]
    label: str | None

    def to_dict(self) -> dict[str, Any]:
        return {"row": self.row, "id": self.id, "text": self.text, "ratings": self.ratings, "label": self.label}


@dataclass
class MergeLabelsResult:
    """The table with its raters' labels. Each count is of distinct posts, in all the samples of the table.

    Attributes:
        rater_columns: The number of labels in each rater's column.
        labelled: The number of rated posts that have a label.
        ties: The number of rated posts that have none, because the vote is tied.
        unrated: The number of drawn posts that nobody has labelled.
        disagreements: The posts on which the raters differ from each other, or from a label that was kept.
        out: The file that was written, if any.
        table: The input with the new columns.
    """

    rater_columns: dict[str, int]
    labelled: int
    ties: int
    unrated: int
    disagreements: list[Disagreement]
    out: Path | None
    table: pd.DataFrame = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `merge-labels --json` prints."""
        return {
            "rater_columns": self.rater_columns,
            "labelled": self.labelled,
            "ties": self.ties,
            "unrated": self.unrated,
            "disagreements": [disagreement.to_dict() for disagreement in self.disagreements],
            "out": str(self.out) if self.out else None,
        }


def merge_labels(
    data: Data,
    sheets: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    raters: str | Iterable[str] = (),
    skip_bad: bool = False,
    runs: PathLike = "runs",
    **data_options: Unpack[DataOptions],
) -> MergeLabelsResult:
    """Add each rater's labels as the column `label_by_RATER`, and write the label with the most votes to `label`.

    A tie stays unlabelled, and a label that a person put in the table is kept. The columns `sample_N` and
    `inclusion_probability_N` record each sample for `prevalence`.

    Args:
        data: The table that the sheets were drawn from, or a later version of it.
        sheets: The filled sheets, in any table format and row order.
        out: The table to write.
        raters: The rater of each sheet. By default, a rater is named after the sheet's file.
        skip_bad: Whether to skip the labelled posts that `data` lacks, instead of raising an error.
        runs: The directory in which `sample_posts` recorded the samples.
        **data_options: The options of `stancelab.load`.

    Returns:
        The table, the counts of labels, and the disagreements.

    Example:
        >>> stancelab.merge_labels("corpus.csv", ["ann.xlsx", "ben.xlsx"], "labelled.csv").disagreements
    """
    paths = [Path(sheet).expanduser() for sheet in ([sheets] if isinstance(sheets, str | os.PathLike) else sheets)]
    output_path = Path(out).expanduser() if out else None
    if output_path:
        if output_path.resolve() in [path.resolve() for path in paths]:
            raise InputError(f"--out {output_path} is one of the sheets. Name another file.")
        check_output(output_path)
    posts = load(data, **data_options)
    check_overwrite(data, posts, output_path, skip_bad=False)
    digests, read_design = compute_unit_digests(posts.rows), cache(partial(SampleDesign.read, runs))
    filled_sheets = [read_filled_sheet(path, posts, digests, read_design, skip_bad) for path in paths]
    if not any(len(sheet.ratings) for sheet in filled_sheets):
        raise InputError(f"No sheet has a label: {format_list(paths) or 'none was given'}.")

    designs = {design.id: design for sheet in filled_sheets for design in sheet.designs}
    posts = replace(posts, codebook=_merge_codebooks(posts.codebook, list(designs.values())))
    for design in designs.values():
        posts = posts.with_columns(columns.create_design_columns(posts, design, digests))
    for rater, sheet in zip(_name_raters(filled_sheets, raters), filled_sheets, strict=True):
        posts = _add_ratings(posts, rater, sheet, digests)
    posts = _assign_majority_labels(posts)
    if not posts.has_column("split"):  # Splits of the earlier labels alone would send all later ones to train.
        posts = replace(posts, rows=posts.rows.assign(split=""))
    return _summarize_ratings(posts.where(~digests.duplicated()), output_path, posts.export(output_path))


def _merge_codebooks(codebook: Codebook, designs: list[SampleDesign]) -> Codebook:
    """Return the table's declared codebook, or else that of the sheets with any other labels of the table."""
    if not codebook.inferred:
        return codebook
    merged = designs[0].codebook
    for other in (*(design.codebook for design in designs[1:]), codebook):
        new_labels = {name: label for name, label in other.labels.items() if name.casefold() not in merged.spellings}
        merged = Codebook(labels=merged.labels | new_labels, domain=merged.domain)
    return merged


def _name_raters(sheets: list[FilledSheet], raters: str | Iterable[str]) -> list[str]:
    """Return the rater of each sheet: a given name, the file's, or its directory's if two files' names would clash."""
    names = raters.split(",") if isinstance(raters, str) else list(raters)
    if names and len(names) != len(sheets):
        raise InputError(f"--raters has {len(names)} name(s) for {len(sheets)} sheet(s). Give one for each.")
    defaults = [[sheet.path.stem for sheet in sheets], [sheet.path.absolute().parent.name for sheet in sheets]]
    for candidates in [names] if names else defaults:
        candidates = [columns.normalize_rater_name(name) for name in candidates]
        pairs = [(name, post) for name, sheet in zip(candidates, sheets, strict=True) for post in sheet.ratings.index]
        if len(set(pairs)) == len(pairs) and not {"", "majority"} & set(candidates):
            return candidates
    raise InputError(
        "Sheets that label the same post need different raters' names, other than 'majority'. Rename the files, or "
        "name each sheet's rater with --raters."
    )


def _read_cells(posts: Posts, name: str) -> pd.Series:
    return posts.get_column(name) if posts.has_column(name) else pd.Series("", posts.rows.index, dtype=object)


def _add_ratings(posts: Posts, rater: str, sheet: FilledSheet, digests: pd.Series) -> Posts:
    """Update the rater's columns with the filled cells of `sheet`."""
    for prefix, field_name in ((columns.RATER_PREFIX, "label"), (columns.NOTE_PREFIX, "note")):
        previous_cells = _read_cells(posts, prefix + rater)
        cells = digests.map(sheet.ratings[field_name]).astype(object).fillna("")
        cells = cells.where(cells != "", previous_cells)
        if (is_changed := (previous_cells != "") & (cells != previous_cells)).any():
            changes = zip(posts.rows["row"][is_changed], previous_cells[is_changed], cells[is_changed], strict=True)
            listing = format_list([f"row {row} from {old!r} to {new!r}" for row, old, new in changes])
            logger.warning(f"{sheet.path} changes {is_changed.sum():,} cell(s) of {prefix}{rater}: {listing}.")
        if cells.any():
            posts = posts.with_columns({prefix + rater: cells.replace("", None)})
    return posts


def _assign_majority_labels(posts: Posts) -> Posts:
    """Write the majority's label to each rated row whose label is blank, or is that of an earlier majority."""
    votes = columns.count_votes(columns.read_ratings(posts, posts.codebook), posts.codebook.names)
    majority = columns.find_majority_labels(votes)
    cells, previous_majority = _read_cells(posts, "label"), _read_cells(posts, columns.MAJORITY_COLUMN)
    labels = parse_labels(cells, posts.codebook)
    is_updated = votes.notna().all(axis=1) & ((labels == "") | (labels == previous_majority))
    updated_columns = {
        columns.MAJORITY_COLUMN: majority.where(is_updated, "").replace("", None),
        "label": majority.where(is_updated, cells).replace("", None),
    }
    rows = posts.rows.assign(label=majority.where(is_updated, labels))
    return replace(posts.with_columns(updated_columns), rows=rows)


def _summarize_ratings(posts: Posts, out: Path | None, table: pd.DataFrame) -> MergeLabelsResult:
    ratings, is_labelled = columns.read_ratings(posts, posts.codebook), posts.rows["label"] != ""
    has_rating = ratings != ""
    is_rated = has_rating.any(axis=1)
    disagreements = [
        Disagreement(
            row["row"],
            row["id"],
            row["text"],
            {name.removeprefix(columns.RATER_PREFIX): label for name, label in ratings.loc[index].items() if label},
            row["label"] or None,
        )
        for index, row in posts.rows[(has_rating & ratings.ne(posts.rows["label"], axis=0)).any(axis=1)].iterrows()
    ]
    return MergeLabelsResult(
        rater_columns=has_rating.sum().to_dict(),
        labelled=int((is_rated & is_labelled).sum()),
        ties=int((is_rated & ~is_labelled).sum()),
        unrated=int((columns.find_drawn_rows(posts) & ~is_rated & ~is_labelled).sum()),
        disagreements=disagreements,
        out=out,
        table=table,
    )
