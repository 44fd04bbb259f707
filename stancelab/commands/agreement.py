"""`agreement`: measure how well columns of labels agree, whether people or machines wrote them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Unpack

import pandas as pd

from stancelab.data import Data, DataOptions, Posts, load
from stancelab.data.annotation.columns import RATER_PREFIX, find_drawn_rows, list_rater_columns, normalize_rater_name
from stancelab.data.annotation.design import compute_unit_digests
from stancelab.data.identity import get_group_ids, identify_posts
from stancelab.data.machine_labels import extend_codebook, read_label_column
from stancelab.evaluation.agreement import Agreement, compute_cohen_kappa, compute_krippendorff_alpha
from stancelab.utils.errors import InputError, format_list, split_names


@dataclass
class AgreementResult:
    """The agreement between columns. Each coefficient has a `value`, a 95% interval `low` to `high`, and its `rows`.

    Attributes:
        rater_columns: The columns that were compared.
        krippendorff_alpha: Krippendorff's alpha for all of them.
        pairwise_kappa: Cohen's kappa for each pair of them.
    """

    rater_columns: list[str]
    krippendorff_alpha: Agreement
    pairwise_kappa: dict[tuple[str, str], Agreement]

    def to_dict(self) -> dict[str, Any]:
        """Return what `agreement --json` prints."""
        alpha = self.krippendorff_alpha
        return {
            "rater_columns": self.rater_columns,
            "krippendorff_alpha": alpha.value,
            "low": alpha.low,
            "high": alpha.high,
            "rows": alpha.rows,
            "pairwise_kappa": [
                {"first": first, "second": second, "kappa": value, "low": low, "high": high, "rows": rows}
                for (first, second), (rows, value, low, high) in self.pairwise_kappa.items()
            ],
        }


def compute_agreement(
    data: Data, rater_columns: str | Iterable[str] = (), **data_options: Unpack[DataOptions]
) -> AgreementResult:
    """Compute Krippendorff's alpha for columns of labels and Cohen's kappa for each pair, with 95% intervals.

    A blank cell or an abstention is a missing rating. Labels are nominal, and match in any of their spellings.

    Args:
        data: A table, which needs no text column.
        rater_columns: Columns of labels or of an LLM's replies. `ann` stands for `label_by_ann`. By default, they are
            the raters' columns that `merge_labels` wrote.
        **data_options: The options of `stancelab.load`.

    Returns:
        The coefficients.

    Example:
        >>> stancelab.compute_agreement("labelled.csv", ["ann", "ben", "prediction"]).krippendorff_alpha.value
    """
    posts = load(data, require_posts=False, **data_options)
    names = [_resolve_column(posts, name) for name in split_names(rater_columns) or list_rater_columns(posts)]
    if len({name.casefold() for name in names}) < max(2, len(names)):
        raise InputError(
            f"--rater-columns must name two or more different columns; got {format_list(names) or 'none'}. "
            f"{posts.name} has: {format_list(list(filter(None, posts.headers)), 30)}."
        )
    codebook = extend_codebook(posts, names)
    if not (result := measure_agreement(posts, {name: read_label_column(posts, name, codebook) for name in names})):
        raise InputError(f"No row has a label in two of the columns {format_list(names)}.")
    return result


def _resolve_column(posts: Posts, name: str) -> str:
    """Return the column of the rater `name`, unless a column has that name itself."""
    rater_column = RATER_PREFIX + normalize_rater_name(name)
    return rater_column if not posts.has_column(name) and posts.has_column(rater_column) else name


def measure_agreement(posts: Posts, labels: dict[str, pd.Series]) -> AgreementResult | None:
    """Return the agreement between the columns of `labels`, or None if no row has a label in two of them.

    A sampled post counts once, because its copies have the labels of one rating.
    """
    table = pd.DataFrame(labels, posts.rows.index)
    rows = posts.rows[(table != "").sum(axis=1) > 1]
    if rows.empty:
        return None
    rows = rows.drop(
        (drawn := rows[find_drawn_rows(posts)[rows.index]]).index[compute_unit_digests(drawn).duplicated()]
    )
    rows = rows.assign(text=rows["text"].where((rows["text"] != "") | (rows["image"] != ""), rows["key"]))
    groups = pd.factorize(get_group_ids(rows.assign(**identify_posts(rows))))[0]
    cells = table.mask(table == "").loc[rows.index].to_numpy(object)
    ratings = pd.factorize(cells.ravel())[0].reshape(cells.shape)
    kappas = {
        (first_name, second_name): compute_cohen_kappa(ratings[:, [first, second]], groups)
        for (first, first_name), (second, second_name) in combinations(enumerate(labels), 2)
    }
    return AgreementResult(list(labels), compute_krippendorff_alpha(ratings, groups), kappas)
