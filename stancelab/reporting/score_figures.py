"""The figures of scores: alone, as differences, and against training rows, costs and the share sent to an LLM."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stancelab.evaluation.significance import PairedTestResult
from stancelab.reporting.plotting import (
    ACCENT_COLOR,
    LINE_HEIGHT_INCHES,
    MUTED_COLOR,
    Plot,
    add_legend,
    add_title,
    count_lines,
    create_figure,
    get_style,
    wrap_label,
)
from stancelab.reporting.terms import format_leading_title, format_pooled_title, format_score_title
from stancelab.runs.cascades import compute_test_cascades, get_dev_cascades
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.learning_curves import find_learning_curves
from stancelab.runs.summary import Score

BASELINE_LINE_STYLES = (":", "--")


def plot_leaderboard(leaderboard: Leaderboard) -> list[Plot]:
    """Plot the leading score of each system and majority baseline, with its confidence interval."""
    summaries = [*leaderboard.systems, *leaderboard.baselines]
    figure = _create_forest_plot(
        {summary.name: summary.get_leading_score(leaderboard.metric) for summary in summaries},
        [ACCENT_COLOR if summary.run else MUTED_COLOR for summary in summaries],
        format_leading_title(leaderboard),
    )
    return [Plot("leaderboard", "Each system's score and interval", figure)]


def plot_differences(tests: Sequence[PairedTestResult], file_stem: str) -> list[Plot]:
    """Plot the difference of each test, if there are any, with its confidence interval."""
    if not tests:
        return []
    figure = _create_forest_plot(
        {f"{test.first} minus {test.second}": Score(test.difference, None, test.low, test.high) for test in tests},
        [ACCENT_COLOR] * len(tests),
        f"Difference in {format_score_title(tests[0].metric, tests[0].average)}",
    )
    figure.axes[0].axvline(0, color=MUTED_COLOR, linestyle=":", linewidth=1, zorder=0)
    return [Plot(file_stem, "Each difference and its interval", figure)]


def _create_forest_plot(scores: dict[str, Score], colors: Sequence[str], x_label: str) -> Figure:
    """Plot each score's interval under its name, which leaves the whole width to the axis."""
    labels = [wrap_label(name, 52) for name in scores]
    positions = np.cumsum([count_lines(label) + 1.1 for label in labels])
    figure, (axes,) = create_figure(0.55 + LINE_HEIGHT_INCHES * positions[-1])
    for position, label, (value, _, low, high), color in zip(positions, labels, scores.values(), colors, strict=True):
        axes.text(0.01, position - 0.3, label, transform=axes.get_yaxis_transform(), va="bottom")
        axes.plot([low, high], [position, position], color=color, alpha=0.4, linewidth=4, solid_capstyle="butt")
        axes.plot(value, position, "o", color=color)
        axes.axhline(position + 0.55, color=MUTED_COLOR, linewidth=0.5)
    axes.set(xlabel=wrap_label(x_label, 52), ylim=(positions[-1] + 0.55, 0.6), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", alpha=0.25)
    return figure


def plot_learning_curves(leaderboard: Leaderboard) -> list[Plot]:
    """Plot the score of each system that was trained on several numbers of rows against that number."""
    if not (curves := find_learning_curves(leaderboard)):
        return []
    figure, (axes,) = create_figure(2.4)
    handles: dict[str, Artist] = {}
    for index, (name, summaries) in enumerate(curves.items()):
        scores = [summary.get_leading_score(leaderboard.metric) for summary in summaries.values()]
        values, _, lows, highs = zip(*scores, strict=True)
        (handles[name],) = axes.plot(list(summaries), values, **get_style(index))
        axes.fill_between(list(summaries), lows, highs, color=get_style(index)["color"], alpha=0.12, linewidth=0)
    for baseline, line_style in zip(leaderboard.baselines, BASELINE_LINE_STYLES, strict=False):
        score = baseline.get_leading_score(leaderboard.metric).value
        handles[baseline.name] = axes.axhline(score, color=MUTED_COLOR, linestyle=line_style, linewidth=1)
    axes.set_xlim(left=0)
    axes.locator_params("x", nbins=5, integer=True)
    _label_axes(axes, "Training rows", format_leading_title(leaderboard))
    add_legend(figure, handles)
    return [Plot("learning-curve", "Each system's score against its number of training rows", figure)]


def plot_costs(leaderboard: Leaderboard) -> list[Plot]:
    """Plot the systems' scores against each cost that was measured."""
    summaries, plots = leaderboard.systems, []
    all_costs: dict[tuple[str, str], Sequence[float | None]] = {
        ("seconds", "Seconds per post"): [summary.seconds_per_post for summary in summaries],
        ("parameters", "Millions of parameters"): [(summary.parameters or 0) / 1e6 for summary in summaries],
        ("tokens", "LLM tokens per post"): [summary.tokens_per_post for summary in summaries],
    }
    for (name, x_label), costs in all_costs.items():
        if not any(costs):
            continue
        figure, (axes,) = create_figure(2.2)
        handles = {
            summary.name: axes.plot(
                cost, summary.get_leading_score(leaderboard.metric).value, linestyle="", **get_style(index)
            )[0]
            for index, (summary, cost) in enumerate(zip(summaries, costs, strict=True))
            if cost
        }
        axes.set_xlim(0, axes.get_xlim()[1] * 1.08)
        axes.locator_params("x", nbins=4)
        _label_axes(axes, x_label, format_leading_title(leaderboard))
        add_legend(figure, handles)
        plots.append(Plot(f"cost-{name}", f"Each system's score against: {x_label}", figure))
    return plots


def plot_cascades(leaderboard: Leaderboard) -> list[Plot]:
    """Plot each cascade's score against the share sent to the LLM: on dev rows if recorded, and on test rows."""
    test_curves, plots = compute_test_cascades(leaderboard), []
    for file_stem, title, curves in (
        ("cascades-dev", "Dev rows, for selecting a share", get_dev_cascades(leaderboard)),
        ("cascades", "Test rows, for reporting only", test_curves),
    ):
        if not curves:
            continue
        figure, (axes,) = create_figure(2.2)
        handles = {}
        for name, curve in curves.items():
            style = get_style(list(test_curves).index(name))
            (handles[name],) = axes.plot(curve.shares, curve.metrics[leaderboard.metric], markersize=3, **style)
        axes.xaxis.set_major_formatter("{x:.0%}")
        _label_axes(axes, "Share of posts sent to the LLM", format_pooled_title(leaderboard, leaderboard.metric))
        add_title(figure, title)
        add_legend(figure, handles)
        plots.append(Plot(file_stem, f"{title}: the score against the share of posts sent to the LLM", figure))
    return plots


def _label_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=wrap_label(y_label, 32))
    axes.grid(alpha=0.25)
