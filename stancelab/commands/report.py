"""The `report` command, which writes one HTML file that works offline."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stancelab.cache import Cache
from stancelab.commands.compare import CompareResult
from stancelab.commands.loading import create_predictor
from stancelab.data import load
from stancelab.fusion.registry import MODELS
from stancelab.fusion.resources import SharedResources
from stancelab.reporting.browser import Explanations
from stancelab.reporting.html_report import write_html_report
from stancelab.reporting.images import find_image_paths
from stancelab.runs.comparison import Leaderboard, build_leaderboards
from stancelab.runs.run import Run
from stancelab.runs.store import find_runs
from stancelab.runs.systems import ModelSystem
from stancelab.utils.errors import InputError, format_list, split_names
from stancelab.utils.files import PathLike, check_writable, write_atomically

logger = logging.getLogger(__name__)

DEFAULT_EXPLANATION_COUNT = 3
RESULT_FILE_FORMATS = {"tables.tex": "latex", "tables.md": "markdown", "results.csv": "csv", "results.json": "json"}


@dataclass
class ReportResult:
    """The path of the HTML file, and of each figure that was saved as a PDF."""

    out: Path
    figures: list[Path] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return what `report --json` prints."""
        return {"out": str(self.out), "figures": [str(path) for path in self.figures]}


def report(
    runs: PathLike | Sequence[PathLike] = "runs",
    *,
    out: PathLike,
    metric: str = "macro_f1",
    baseline: PathLike | None = None,
    contrasts: Sequence[Sequence[PathLike]] = (),
    figures: PathLike | None = None,
    explain: str | Iterable[str] | None = None,
    image_size: int | None = None,
    cache: PathLike = "cache",
) -> ReportResult:
    """Write an HTML report on runs. It contains their test posts and reduced copies of their images.

    Args:
        runs: One or more runs, or directories that contain runs.
        out: The file to write, which must end in `.html`.
        metric: The metric that ranks the runs and that the paired tests compare.
        baseline: The system to test every other one against, as in `compare`.
        contrasts: The pairs of systems to test, as in `compare`.
        figures: A directory in which to save each figure as a PDF too.
        explain: The IDs of the test posts on which to show the attention weights of the best model that has any, such
            as TMPT, or `"none"`. By default, the first three posts.
        image_size: The longest side of an image, in pixels. By default, 1,280 for up to 150 images, and less for more.
        cache: The cache directory.

    Returns:
        The paths of the files that were written.

    Example:
        >>> stancelab.report(out="report.html", figures="figures", explain=["p1", "p7"])
    """
    path, figure_directory = Path(out), Path(figures) if figures else None
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html; got {out}.")
    if image_size is not None and image_size < 1:
        raise InputError(f"--image-size must be at least 1; got {image_size}.")
    check_writable(path)
    if figure_directory:
        check_writable(figure_directory / "figure.pdf")
    leaderboards = build_leaderboards(find_runs(runs), metric, baseline, contrasts)
    post_ids = None if explain is None else set(split_names(explain)) - {"none"}
    if post_ids and (unknown_ids := post_ids.difference(*(board.runs[0].rows["id"] for board in leaderboards))):
        raise InputError(f"--explain: no test row has the id {format_list(sorted(unknown_ids))}.")
    explanations = [_explain_best_model(leaderboard, post_ids, cache) for leaderboard in leaderboards]
    return ReportResult(path, write_html_report(leaderboards, explanations, path, figure_directory, image_size))


def write_results(comparison: CompareResult, output_directory: PathLike, *, cache: PathLike = "cache") -> list[Path]:
    """Write `report.html`, the tables of `comparison` in every format, and its figures. Return their paths."""
    directory, leaderboards = Path(output_directory), comparison.boards
    for name, file_format in RESULT_FILE_FORMATS.items():
        with write_atomically(directory / name) as temporary_path:
            text = comparison.format_document(file_format, details=True)
            temporary_path.write_text(text, encoding="utf-8", newline="")
    explanations = [_explain_best_model(leaderboard, None, cache) for leaderboard in leaderboards]
    figure_paths = write_html_report(leaderboards, explanations, directory / "report.html", directory / "figures")
    return [directory / "report.html", *(directory / name for name in RESULT_FILE_FORMATS), *figure_paths]


def _explain_best_model(leaderboard: Leaderboard, post_ids: set[str] | None, cache: PathLike) -> Explanations:
    """Explain the posts with `post_ids`. If that is None, a model that fails to load causes only a warning."""
    name = next((name for name, run in leaderboard.runs_by_name.items() if _has_explanations(run)), None)
    if name is None:
        return {}
    run = leaderboard.runs_by_name[name]
    if post_ids is not None:
        return _explain_rows(name, run, np.flatnonzero(run.rows["id"].isin(post_ids)).tolist(), cache)
    try:
        return _explain_rows(name, run, range(min(DEFAULT_EXPLANATION_COUNT, len(run.rows))), cache)
    except InputError as error:
        logger.warning(f"Omitting the attention weights of {name}: {error}")
        return {}


def _has_explanations(run: Run) -> bool:
    system = run.system
    return isinstance(system, ModelSystem) and system.model in MODELS and MODELS[system.model].has_explanations


def _explain_rows(name: str, run: Run, row_indices: Sequence[int], cache: PathLike) -> Explanations:
    if not row_indices:
        return {}
    rows = run.rows.iloc[list(row_indices)]
    images = list(map(find_image_paths([run]).get, rows["image_digest"], rows["image"], strict=True))
    posts = load(rows.assign(image=images), codebook=run.codebook)
    posts.drop_invalid(posts.find_broken_images(), skip_bad=False)
    with Cache(cache) as open_cache:
        explanations = create_predictor(run).explain(posts, SharedResources(open_cache))
    return {row_indices[index]: explanation | {"system": name} for index, explanation in explanations.items()}
