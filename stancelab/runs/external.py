"""Validate predictions that were made outside stancelab, and convert them to a run's predictions table."""

import logging
from collections import defaultdict
from difflib import get_close_matches

import numpy as np
import pandas as pd

from stancelab.data.authorship import find_stale_cells
from stancelab.data.cells import convert_to_text, normalize_ids
from stancelab.data.codebook import Codebook, normalize_label
from stancelab.data.identity import normalize_target
from stancelab.data.posts import Posts
from stancelab.data.verdicts import VerdictParser, get_choices
from stancelab.evaluation.metrics import ABSTENTION
from stancelab.runs.layout import get_probability_columns
from stancelab.utils.errors import InputError, format_list, format_unknown_name

logger = logging.getLogger(__name__)

DEFAULT_PREDICTION_COLUMN = "prediction"
PROBABILITY_SUM_TOLERANCE = 0.02
MAX_STRAY_SHARE = 0.05
"""In a column of labels, a repeated word in a larger share of the rows is a class that the codebook lacks."""
MISSPELLING_SIMILARITY = 0.8


def build_predictions(posts: Posts, table: pd.DataFrame | None, prediction_column: str) -> pd.DataFrame:
    """Return the predictions for the test rows of `posts`, as `save_run` takes them.

    They are read from `table`, which is matched to `posts` by ID, or from the columns of `posts` if `table` is None.
    """
    test = posts.require_split("test")
    if table is None:
        cells = pd.DataFrame({name: test.get_column(name).tolist() for name in test.headers})
        cells.index = pd.Index(test.rows["row"])
    else:
        cells = pd.DataFrame({str(name).strip().casefold(): convert_to_text(table[name]).tolist() for name in table})
        cells.index = table.index
    if prediction_column not in cells:
        raise InputError(
            f"There is no column {prediction_column!r}, only {format_list(list(cells), 20)}. "
            "Name the column of predictions with --prediction."
        )
    if table is not None:
        cells = cells.iloc[_match_test_rows(posts, cells, prediction_column)]
    elif stale_rows := test.rows.loc[find_stale_cells(test, prediction_column), "row"].tolist():
        raise InputError(
            f"The post was edited after its {prediction_column} was generated, in row {format_list(stale_rows)}. "
            "Generate that column again before you score it."
        )

    labels = _parse_labels(cells[prediction_column], test.codebook)
    predictions = pd.DataFrame({"seed": 0, "key": test.rows["key"].tolist(), "prediction": labels})
    # The `p_LABEL` columns belong to the column `prediction`, and not to another system's column in the same table.
    if prediction_column == DEFAULT_PREDICTION_COLUMN and (columns := _find_probability_columns(cells, test.codebook)):
        probabilities = _parse_probabilities(cells[columns])
        _warn_about_swapped_columns(probabilities, pd.Index(test.codebook.names).get_indexer(labels))
        predictions[get_probability_columns(test.codebook.names)] = probabilities
    return predictions


def _match_test_rows(posts: Posts, cells: pd.DataFrame, prediction_column: str) -> list[int]:
    """Return the index in `cells` of each test row's prediction, matching by ID and by target if `cells` has one."""
    if "id" not in cells:
        raise InputError(format_unknown_name("column", "id", cells.columns))
    rows, ids = posts.select_labelled("test").rows, normalize_ids(cells["id"]).tolist()
    if not posts.has_column("id") or not rows["id"].all():
        raise InputError(f"Predictions are matched by id, and some test rows of {posts.name} have none.")
    if unknown_ids := sorted(set(ids) - set(normalize_ids(convert_to_text(posts.table[posts.headers["id"]])))):
        raise InputError(
            f"{len(unknown_ids):,} id(s) of the predictions are not in {posts.name}: {format_list(unknown_ids)}."
        )
    has_targets = "target" in cells
    target_counts = rows.groupby("id")["target"].nunique()
    if not has_targets and (ambiguous_ids := target_counts.index[target_counts > 1].tolist()):
        raise InputError(
            f"The id {format_list(ambiguous_ids)} has several targets. Add a `target` column to the predictions."
        )

    def get_match_keys(row_ids: list[str], table: pd.DataFrame) -> list[tuple[str, str]]:
        targets = table["target"].map(normalize_target) if has_targets else [""] * len(table)
        return list(zip(row_ids, targets, strict=True))

    indices_by_key = defaultdict(list)
    for index, key in enumerate(get_match_keys(ids, cells)):
        indices_by_key[key].append(index)
    matches = [indices_by_key[key] for key in get_match_keys(rows["id"].tolist(), rows)]
    if missing_ids := [row_id for row_id, indices in zip(rows["id"], matches, strict=True) if not indices]:
        raise InputError(f"{len(missing_ids):,} test row(s) have no prediction: id {format_list(missing_ids)}.")
    values = cells[prediction_column].tolist()
    if conflicting_ids := [ids[indices[0]] for indices in matches if len({values[index] for index in indices}) > 1]:
        raise InputError(f"The id {format_list(conflicting_ids)} has several different predictions.")
    return [indices[0] for indices in matches]


def _parse_labels(cells: pd.Series, codebook: Codebook) -> list[str | None]:
    """Parse each cell as a label in any accepted spelling, or as an LLM's reply. None is an abstention.

    `cells` is named after its column, and indexed by the row numbers that messages use.
    """
    if (cells == "").all():
        raise InputError(f"The column {cells.name!r} is blank in every test row, so there is nothing to score.")
    parser = VerdictParser(codebook)
    labels = {cell: codebook.spellings.get(normalize_label(cell)) or parser.parse(cell) for cell in set(cells)}
    if len(unparsed := cells[[bool(cell and not labels[cell]) for cell in cells]]):
        _check_unknown_labels(cells, unparsed, codebook)
        logger.warning(
            f"{len(unparsed):,} prediction(s) state no label, and count as abstentions: "
            f"row {format_list(unparsed.index.tolist())}."
        )
    if any(label and parser.uses_letter(cell) for cell, label in labels.items()):
        letters = format_list([f"{letter}={label}" for letter, label in get_choices(codebook).items()], 26)
        logger.warning(f"Letters are read as {letters}. If the prompt had other labels, pass them with --codebook.")
    return [labels[cell] for cell in cells]


def _check_unknown_labels(cells: pd.Series, unparsed: pd.Series, codebook: Codebook) -> None:
    """Raise an `InputError` if a column of labels, unlike one of free-form replies, has a misspelled or unknown one."""
    if any(" " in cell and normalize_label(cell) not in codebook.spellings for cell in set(cells)):
        return
    for cell, count in unparsed.value_counts().items():
        value = str(cell)
        is_class = count > max(1, MAX_STRAY_SHARE * len(cells)) and value[-1].isalnum()
        if is_class or get_close_matches(normalize_label(value), codebook.spellings, cutoff=MISSPELLING_SIMILARITY):
            rows = format_list(unparsed.index[unparsed == value].tolist())
            message = format_unknown_name("prediction", value, codebook.spellings)
            raise InputError(f"{message} It is in row {rows}. Leave it blank for an abstention.")


def _find_probability_columns(cells: pd.DataFrame, codebook: Codebook) -> list[str]:
    """Return each label's `p_LABEL` column, in any accepted spelling of the label, or [] if no label has one."""
    columns = {
        label: column
        for column in cells
        if column.startswith("p_") and (label := codebook.spellings.get(normalize_label(column.removeprefix("p_"))))
    }
    if not columns:
        return []
    if missing_labels := [label for label in codebook.names if label not in columns]:
        missing_columns = format_list(get_probability_columns(missing_labels))
        raise InputError(f"Provide a probability for every label or for none. {missing_columns} is missing.")
    return [columns[label] for label in codebook.names]


def _parse_probabilities(cells: pd.DataFrame) -> np.ndarray:
    """Parse `cells` as rows of probabilities, normalized to sum to 1. A blank row becomes NaN."""
    values: np.ndarray = cells.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    is_blank = (cells == "").all(axis=1).to_numpy()
    is_distribution = (values >= 0).all(1) & np.isclose(values.sum(1), 1, atol=PROBABILITY_SUM_TOLERANCE)
    if not (is_blank | is_distribution).all():
        raise InputError(f"On each row, {format_list(list(cells))} must be numbers that add up to 1, or all blank.")
    return values / values.sum(1, keepdims=True)


def _warn_about_swapped_columns(probabilities: np.ndarray, predicted: np.ndarray) -> None:
    is_below_maximum = probabilities[np.arange(len(predicted)), predicted] < probabilities.max(1)
    if count := (is_below_maximum & (predicted != ABSTENTION)).sum():
        logger.warning(f"{count:,} prediction(s) are not their row's most probable label. Are the p_ columns swapped?")
