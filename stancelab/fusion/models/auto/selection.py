"""Fit the probes of `auto`, and select the optional views that lower the held-out loss."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from stancelab.evaluation.stacking import LogitStacker
from stancelab.fusion.models.auto.probes import fit_probe
from stancelab.fusion.models.auto.views import View
from stancelab.fusion.module import Post

logger = logging.getLogger(__name__)

FOLD_COUNT = 5
MIN_GAIN_STANDARD_ERRORS = 1.25
"""How much a view must lower the held-out loss. With a fitted weight, a useless view gains half a z-score."""


class ProbeCandidate(NamedTuple):
    """One view's probe for all targets, or its probes for each target. The arrays are shaped like the view's."""

    view: View
    weight: np.ndarray
    bias: np.ndarray
    held_out_scores: np.ndarray


def _assign_folds(groups: np.ndarray) -> np.ndarray:
    """Assign whole groups to the folds in turn, from the largest to the smallest."""
    groups_by_size = np.argsort(-np.bincount(groups), kind="stable")
    folds: np.ndarray = np.argsort(groups_by_size)[groups] % FOLD_COUNT
    return folds


def is_significant_gain(gains: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether the rows' gains in log-likelihood exceed their standard error, clustered by group."""
    sums, sizes = np.bincount(groups, gains), np.bincount(groups)
    standard_error = np.linalg.norm(sums - sizes * gains.mean())
    return bool(sums.sum() > MIN_GAIN_STANDARD_ERRORS * standard_error and gains.mean() > 1e-3)


class ViewSelector:
    """Fits probes on the first `train_count` posts. The others are only scored."""

    def __init__(
        self, posts: Sequence[Post], labels: np.ndarray, label_count: int, groups: np.ndarray, train_count: int
    ) -> None:
        self._posts, self._labels, self._groups = posts, labels, groups
        self._one_hot = np.eye(label_count, dtype=np.float32)[labels]
        self._folds = np.r_[_assign_folds(groups[:train_count]), np.full(len(labels) - train_count, -1)]

    def select(
        self, core_views: Sequence[View], optional_views: Sequence[View], title: str
    ) -> tuple[list[ProbeCandidate], LogitStacker]:
        """Return the probes of the core views and of the useful optional ones, with their weights."""
        selected = [candidate for view in core_views for candidate in self._fit_candidates(view)]
        stacker, log_likelihoods = self._stack(selected)
        for view in optional_views:
            extended = selected + self._fit_candidates(view)
            extended_stacker, extended_log_likelihoods = self._stack(extended)
            if is_useful := is_significant_gain(extended_log_likelihoods - log_likelihoods, self._groups):
                selected, stacker, log_likelihoods = extended, extended_stacker, extended_log_likelihoods
            outcome = "lowers the held-out loss" if is_useful else "gives no significant gain, and is excluded"
            logger.info(f"{title}: the {view.name} {outcome}.")
        return selected, stacker

    def _stack(self, candidates: list[ProbeCandidate]) -> tuple[LogitStacker, np.ndarray]:
        scores = np.stack([candidate.held_out_scores for candidate in candidates])
        stacker = LogitStacker.fit(scores, self._labels, len(self._labels))
        return stacker, stacker.predict_log_proba(scores)[range(len(self._labels)), self._labels]

    @torch.no_grad()
    def _fit_candidates(self, view: View) -> list[ProbeCandidate]:
        items = view.get_items(self._posts)
        rows = np.flatnonzero([item is not None for item in items])
        folds = self._folds[rows]
        if not (folds >= 0).any():
            return []
        features = view.encoder(view.create_column(items).collate(rows.tolist())).cpu().numpy()
        probe_indices = np.array(view.get_probe_indices(self._posts))[rows]
        keys = [(self._groups[row], items[row]) for row in rows]
        duplicate_counts = Counter(keys)
        sample_weight = np.array([1 / duplicate_counts[key] for key in keys], np.float32)

        def fit_candidate(subsets: list[tuple[int | slice, np.ndarray]]) -> ProbeCandidate:
            shapes = view.weight.shape, view.bias.shape, self._one_hot.shape
            candidate = ProbeCandidate(view, *map(np.zeros, shapes))
            for index, mask in subsets:
                if (mask & (folds >= 0)).any():
                    probe = fit_probe(features[mask], self._one_hot[rows[mask]], folds[mask], sample_weight[mask])
                    candidate.weight[index], candidate.bias[index] = probe.weight.T, probe.bias
                    candidate.held_out_scores[rows[mask]] = probe.held_out_scores
            return candidate

        candidates = [fit_candidate([(slice(None), np.ones(len(rows), bool))])]
        if view.probe_indices:
            candidates.append(fit_candidate([(index, probe_indices == index) for index in view.probe_indices.values()]))
        return candidates
