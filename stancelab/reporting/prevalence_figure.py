"""Plot each label's share by group, with its confidence interval."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from stancelab.data.grouping import BLANK_GROUP
from stancelab.evaluation.prevalence import LabelShare
from stancelab.reporting import plotting
from stancelab.utils.errors import InputError

MAX_PANEL_COUNT, MAX_CATEGORY_COUNT, MAX_PERIOD_TICK_COUNT = 30, 100, 8
SERIES_SPREAD = 0.5
"""The fraction of the distance between two groups over which the labels' markers are spread."""

type Panel = dict[str, dict[str, LabelShare]]
"""The shares by label, and then by their value on the axis of groups."""


def write_share_figure(
    shares: Sequence[LabelShare], axis_column: str, axis_values: list[str], is_time: bool, path: Path
) -> None:
    """Plot `shares` along the `axis_values` of `axis_column`, with a panel for each value of the other columns."""
    panels = _split_panels(shares, axis_column)
    if len(panels) > MAX_PANEL_COUNT or (len(axis_values) > MAX_CATEGORY_COUNT and not is_time):
        raise InputError(
            f"Cannot plot {len(panels):,} panel(s) of {len(axis_values):,} group(s): the limits are {MAX_PANEL_COUNT} "
            f"and {MAX_CATEGORY_COUNT}. Use fewer columns in --group-by, or omit --plot."
        )
    labels, column_count = list(dict.fromkeys(share.label for share in shares)), min(2, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    panel_height = 2.2 if is_time else 0.8 + len(axis_values) * (0.12 + 0.08 * len(labels))
    with plotting.use_report_style():
        figure = Figure((plotting.COLUMN_WIDTH_INCHES * column_count, panel_height * row_count), layout="constrained")
        for index, (title, panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(row_count, column_count, index, title=plotting.wrap_label(title))
            _draw_shares(axes, panel, axis_values, is_time)
            _label_axes(axes, axis_values, is_time)
        handles: dict[str, Artist] = {
            label: Line2D([], [], **plotting.get_style(index)) for index, label in enumerate(labels)
        }
        if any(share.too_few_gold_rows and share.share is not None for share in shares):
            handles["too few gold rows"] = Line2D([], [], color="gray", marker="o", markerfacecolor="white", ls="")
        plotting.add_legend(figure, handles)
        plotting.save_figure(figure, path)


def _split_panels(shares: Sequence[LabelShare], axis_column: str) -> dict[str, Panel]:
    panels: dict[str, Panel] = defaultdict(lambda: defaultdict(dict))
    for share in shares:
        values = {"target": share.target} | share.group
        axis_value = values.pop(axis_column)
        title = ", ".join(value if name == "target" else f"{name}: {value}" for name, value in values.items() if value)
        panels[title][share.label][axis_value] = share
    return panels


def _draw_shares(axes: Axes, panel: Panel, axis_values: list[str], is_time: bool) -> None:
    """Draw periods from left to right with a line through them, and other groups from top to bottom."""
    for index, shares in enumerate(panel.values()):
        style, offset = plotting.get_style(index), SERIES_SPREAD * ((index + 0.5) / len(panel) - 0.5)
        positions, points = np.arange(len(axis_values)) + offset, [shares.get(value) for value in axis_values]
        values = [(point.share, point.low, point.high) if point else (None,) * 3 for point in points]
        estimates, lows, highs = np.array(values, float).T
        colors = ["white" if point and point.too_few_gold_rows else style["color"] for point in points]
        (axes.vlines if is_time else axes.hlines)(positions, lows, highs, color=style["color"], linewidth=1)
        x, y = (positions, estimates) if is_time else (estimates, positions)
        axes.scatter(
            x, y, marker=style["marker"], facecolors=colors, edgecolors=style["color"], zorder=3, clip_on=False
        )
        if is_time:
            is_period = np.array(axis_values) != BLANK_GROUP
            axes.plot(x[is_period], y[is_period], color=style["color"], linewidth=0.7, alpha=0.6)


def _label_axes(axes: Axes, axis_values: list[str], is_time: bool) -> None:
    share_axis, group_axis = (axes.yaxis, axes.xaxis) if is_time else (axes.xaxis, axes.yaxis)
    step = math.ceil(len(axis_values) / MAX_PERIOD_TICK_COUNT) if is_time else 1
    tick_labels = [plotting.wrap_label(value[:60], 20) for value in axis_values[::step]]
    group_axis.set_ticks(range(0, len(axis_values), step), tick_labels)
    share_axis.set_major_formatter(PercentFormatter(1, decimals=0))
    share_axis.set_label_text("Share, with its 95% interval")
    share_axis.grid(color=plotting.MUTED_COLOR, alpha=0.25, linewidth=0.5)
    if is_time:
        axes.set(xlim=(-0.5, len(axis_values) - 0.5), ylim=(0, 1))
        axes.tick_params("x", labelrotation=30, labelrotation_mode="xtick")
    else:
        axes.set(xlim=(0, 1), ylim=(len(axis_values) - 0.5, -0.5))
