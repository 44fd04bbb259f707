"""The cascades that can be formed from a leaderboard's runs."""

from collections.abc import Sequence

import numpy as np

from stancelab.evaluation.cascade import DEFAULT_SHARES, CascadeCurve, compute_cascade_curve
from stancelab.evaluation.metrics import ABSTENTION
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.layout import get_model_probability_columns
from stancelab.runs.run import Run
from stancelab.runs.systems import CombinedSystem, TrainedSystem, ZeroShotSystem


def compute_test_cascades(
    leaderboard: Leaderboard, shares: Sequence[float] = DEFAULT_SHARES
) -> dict[str, CascadeCurve]:
    """Compute the test curve of each combined run, and of the best trained run followed by each zero-shot run.

    Models with generated inputs are omitted, since they need an LLM for every post. These curves are for reporting.
    To select a share, use `get_dev_cascades`.
    """
    runs = _get_candidate_runs(leaderboard)
    curves = {
        name: compute_cascade_curve(run.gold, _get_model_probabilities(run), run.predicted, run.labels, shares)
        for name, run in runs.items()
        if isinstance(run.system, CombinedSystem)
    }
    model_name = next((name for name, run in runs.items() if isinstance(run.system, TrainedSystem)), None)
    if model_name is None or (model_run := runs[model_name]).probabilities is None:
        return curves
    for llm_name, llm_run in runs.items():
        if isinstance(llm_run.system, ZeroShotSystem):
            predicted = _override_predictions(model_run, llm_run)
            curves[f"{model_name}, then {llm_name}"] = compute_cascade_curve(
                model_run.gold, model_run.probabilities, predicted, model_run.labels, shares
            )
    return curves


def get_dev_cascades(leaderboard: Leaderboard) -> dict[str, CascadeCurve]:
    """Return the dev curve of each combined run that recorded one, by the names of `compute_test_cascades`."""
    return {
        name: run.system.dev_cascade
        for name, run in _get_candidate_runs(leaderboard).items()
        if isinstance(run.system, CombinedSystem) and run.system.dev_cascade
    }


def _get_candidate_runs(leaderboard: Leaderboard) -> dict[str, Run]:
    return {
        summary.name: run
        for summary, run in zip(leaderboard.systems, leaderboard.runs, strict=True)
        if not run.generated_inputs
    }


def _get_model_probabilities(combined_run: Run) -> np.ndarray:
    columns = get_model_probability_columns(combined_run.codebook.names)
    probabilities: np.ndarray = combined_run.predictions[columns].to_numpy()
    return probabilities.reshape(*combined_run.predicted.shape, -1)


def _override_predictions(model_run: Run, llm_run: Run) -> np.ndarray:
    """Return the LLM's verdicts as the model's label indices, or the model's prediction where there is no verdict."""
    indices = [model_run.labels.index(label) if label in model_run.labels else ABSTENTION for label in llm_run.labels]
    verdicts = np.array([*indices, ABSTENTION])[llm_run.predicted]
    return np.where(verdicts == ABSTENTION, model_run.predicted, verdicts)
