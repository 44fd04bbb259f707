"""Detect labelled rows that are not a random part of the rows that they should represent."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stancelab.evaluation.sampling import compute_mean_p_value, compute_order_p_value, compute_sampling_p_value
from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)

SAMPLING_SIGNIFICANCE = 0.002
"""The probability, over all targets, of treating gold rows that are a random sample as though they were not."""


@dataclass(frozen=True)
class RandomnessTest:
    """Tests one target's rows, as `select_gold_sample` describes them, at the level `max_p_value`."""

    predictions: pd.DataFrame
    may_be_out_of_fold: bool
    max_p_value: float

    def check_gold_rows(self, rows: pd.DataFrame, groups: np.ndarray) -> None:
        """Raise an `InputError` if the gold rows are evidently not a random sample of `rows` or of their `groups`."""
        is_gold, predictions = rows["is_gold"].to_numpy(), self.predictions.loc[rows.index]
        if (p_value := self._compare_predictions(rows, is_gold, pd.factorize(groups[is_gold])[0])) < self.max_p_value:
            labels = pd.get_dummies(predictions.idxmax(axis=1))
            gold_shares, other_shares = labels[is_gold].mean(), labels[~is_gold].mean()
            label, confidences = (gold_shares - other_shares).idxmax(), predictions.max(axis=1)
            raise InputError(
                f"The {is_gold.sum():,} labelled rows about {rows['target'].iloc[0]!r} are not a random sample of its "
                f"rows (p = {p_value:.1g}), so they would bias the shares. The model predicts {label!r} for "
                f"{gold_shares[label]:.0%} of them and for {other_shares[label]:.0%} of the unlabelled rows, with a "
                f"mean confidence of {confidences[is_gold].mean():.2f} and {confidences[~is_gold].mean():.2f}. "
                "Draw a sample of the other rows with `sample`; these labels are then counted as they are."
            )

    def has_selective_gaps(self, drawn_posts: pd.DataFrame) -> bool:
        """Return whether the rated posts are no random part of `drawn_posts`, as in an unfinished, sorted sheet."""
        is_rated = drawn_posts["is_known"].to_numpy()
        if is_rated.all() or not is_rated.any():
            return False
        p_values = {
            name: compute_order_p_value(drawn_posts[name].str.casefold().tolist(), is_rated)
            for name in ("id", "text", "context")
        }
        p_values["predictions"] = self._compare_predictions(drawn_posts, is_rated, np.arange(is_rated.sum()))
        cause = min(p_values, key=p_values.__getitem__)
        if is_selective := p_values[cause] * len(p_values) < self.max_p_value:
            logger.warning(
                f"The {(~is_rated).sum():,} sampled post(s) about {drawn_posts['target'].iloc[0]!r} that nobody "
                f"labelled differ from the others in their {cause}, so the intervals allow for any label there. To "
                "narrow them, finish the sheet."
            )
        return is_selective

    def _compare_predictions(self, rows: pd.DataFrame, is_selected: np.ndarray, groups: np.ndarray) -> float:
        compute_p_value = compute_mean_p_value if self.may_be_out_of_fold else compute_sampling_p_value
        return compute_p_value(self.predictions.loc[rows.index].to_numpy(), is_selected, groups)
