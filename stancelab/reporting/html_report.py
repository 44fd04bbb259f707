"""Assemble tables, figures and the post browser into one HTML file that works offline."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from stancelab.reporting import comparison_tables, diagnostic_figures, score_figures
from stancelab.reporting.ablations import list_ablations
from stancelab.reporting.browser import Explanations, build_browser_data
from stancelab.reporting.confusions import ConfusionMatrix
from stancelab.reporting.findings import describe_leaderboard
from stancelab.reporting.images import embed_images
from stancelab.reporting.notes import describe_rows
from stancelab.reporting.plotting import Plot, encode_svg_url, save_figure, use_report_style
from stancelab.reporting.score_tables import build_leaderboard_table
from stancelab.reporting.tables import format_count
from stancelab.reporting.terms import define_terms
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.description import list_prompts
from stancelab.utils.files import write_atomically
from stancelab.utils.progress import track_progress
from stancelab.utils.version import __version__

TEMPLATE_DIRECTORY = Path(__file__).parent / "page"


def _plot_contrasts(leaderboard: Leaderboard) -> list[Plot]:
    return score_figures.plot_differences(leaderboard.leading_tests if leaderboard.contrasts.pairs else [], "contrasts")


PLOT_FUNCTIONS: dict[str, Callable[[Leaderboard], list[Plot]]] = {
    "leaderboard": score_figures.plot_leaderboard,
    "contrasts": _plot_contrasts,
    "learning_curves": score_figures.plot_learning_curves,
    "costs": score_figures.plot_costs,
    "cascades": score_figures.plot_cascades,
    "curves": diagnostic_figures.plot_roc_and_calibration,
    "embeddings": diagnostic_figures.plot_embeddings,
}
"""The plots of a leaderboard, by the name that the template uses. A list is empty if the runs have no data for it."""


class _Image(NamedTuple):
    url: str
    description: str


@dataclass
class _PlotExporter:
    """Encodes plots for the page. If it has a `directory`, it also saves them there, and collects their paths."""

    directory: Path | None
    file_prefix: str
    pdf_paths: list[Path] = field(default_factory=list)

    def export_plots(self, plots: Sequence[Plot]) -> list[_Image]:
        images = [_Image(encode_svg_url(plot.figure), plot.description) for plot in plots]
        self.save_plots(plots)
        return images

    def save_plots(self, plots: Iterable[Plot]) -> None:
        if self.directory:
            for plot in plots:
                self.pdf_paths.append(self.directory / f"{self.file_prefix}{plot.file_stem}.pdf")
                save_figure(plot.figure, self.pdf_paths[-1])


def write_html_report(
    leaderboards: Sequence[Leaderboard],
    explanations: Sequence[Explanations],
    path: Path,
    figure_directory: Path | None = None,
    image_size: int | None = None,
) -> list[Path]:
    """Write the report to `path`, with an article for each leaderboard and its `explanations`.

    If `figure_directory` is given, each figure is also saved there as a PDF. Return the paths of those files.
    """
    articles, pdf_paths = [], []
    for leaderboard, leaderboard_explanations in zip(leaderboards, explanations, strict=True):
        prefix = f"{leaderboard.split}-{leaderboard.fingerprint[:6]}-" if len(leaderboards) > 1 else ""
        exporter = _PlotExporter(figure_directory, prefix)
        with use_report_style():
            article = _build_tables(leaderboard) | _build_figures(leaderboard, exporter)
        images = embed_images(leaderboard.runs, image_size)
        browser_data = build_browser_data(leaderboard, leaderboard_explanations, images)
        articles.append(article | {"images": images, "browser_data": browser_data})
        pdf_paths += exporter.pdf_paths
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    page = environment.get_template("report.html").stream(
        articles=articles, define_terms=define_terms, format_count=format_count, version=__version__
    )
    with write_atomically(path) as temporary_path:
        page.dump(str(temporary_path), encoding="utf-8")
    return pdf_paths


def _build_tables(leaderboard: Leaderboard) -> dict[str, Any]:
    return {
        "leaderboard": leaderboard,
        "rows": describe_rows(leaderboard),
        "finding": describe_leaderboard(leaderboard),
        "leaderboard_table": build_leaderboard_table(leaderboard),
        "target_tables": comparison_tables.build_target_tables(leaderboard),
        "contrast_tables": comparison_tables.build_contrast_tables(leaderboard),
        "description_tables": comparison_tables.build_description_tables(leaderboard),
        "detail_tables": comparison_tables.build_detail_tables(leaderboard),
        "prompts": list_prompts(leaderboard.runs_by_name),
    }


def _build_figures(leaderboard: Leaderboard, exporter: _PlotExporter) -> dict[str, Any]:
    figures = {}
    with track_progress("Plotting", len(PLOT_FUNCTIONS)) as advance:
        for name, create_plots in PLOT_FUNCTIONS.items():
            figures[name] = exporter.export_plots(create_plots(leaderboard))
            advance(1)
    ablations = [
        (ablation, exporter.export_plots(score_figures.plot_differences(ablation.tests, f"ablation-{number}")))
        for number, ablation in enumerate(list_ablations(leaderboard), 1)
    ]
    matrices = [ConfusionMatrix.from_run(name, run) for name, run in leaderboard.runs_by_name.items()]
    exporter.save_plots(
        diagnostic_figures.plot_confusion_matrix(matrix, f"confusion-{number}")
        for number, matrix in enumerate(matrices, 1)
    )
    return {"figures": figures, "ablations": ablations, "confusion_matrices": matrices}
