"""The learning curves that can be formed from a leaderboard's runs."""

from collections import defaultdict

from stancelab.runs.comparison import Leaderboard
from stancelab.runs.run import Run
from stancelab.runs.summary import RunSummary
from stancelab.runs.systems import TrainedSystem
from stancelab.utils.files import compute_digest


def find_learning_curves(leaderboard: Leaderboard) -> dict[str, dict[int, RunSummary]]:
    """Return the systems that differ only in their training rows, by ascending number of those rows.

    A curve has the name of its last system. Of several systems with one number of rows, it has that with most seeds.
    """
    curves = defaultdict[str, dict[int, RunSummary]](dict)
    pairs = zip(leaderboard.systems, leaderboard.runs, strict=True)
    for summary, run in sorted(pairs, key=lambda pair: (pair[0].train_rows or 0, pair[0].seeds, pair[0].name)):
        if isinstance(run.system, TrainedSystem) and summary.train_rows:
            curves[_compute_curve_key(run, run.system)][summary.train_rows] = summary
    return {points[max(points)].name: points for points in curves.values() if len(points) > 1}


def _compute_curve_key(run: Run, system: TrainedSystem) -> str:
    """Return a digest of the model and its inputs. A grid may select other settings for each number of rows."""
    searched_names = {name for trial in system.grid_trials for name in trial.settings}
    settings = {name: value for name, value in system.settings.items() if name not in searched_names}
    input_cells = {name: run.rows[name].tolist() for name in system.use}
    return compute_digest([system.model, system.protocol, settings, input_cells])
