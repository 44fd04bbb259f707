"""The JSON that the scripts in `page/` read to show the posts."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from stancelab.data.columns import CONTEXT_COLUMN
from stancelab.evaluation.metrics import ABSTENTION
from stancelab.reporting.confusions import NO_ANSWER, compute_ensemble_predictions, format_ensemble_name
from stancelab.reporting.images import EmbeddedImages
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.description import get_model_name
from stancelab.runs.run import Run, get_generated_columns
from stancelab.runs.systems import ZeroShotSystem

MAX_TEXT_LENGTH = 20_000
MISSING_IMAGE = -1
GATE_COLUMN_PREFIX = "gate_"
POST_COLUMNS = ("text", "image", CONTEXT_COLUMN.name)

type Explanations = dict[int, dict[str, Any]]
"""A model's explanations, by the index of the post among the leaderboard's test rows."""


def build_browser_data(leaderboard: Leaderboard, explanations: Explanations, images: EmbeddedImages) -> dict[str, Any]:
    """Build the posts with each system's predictions. Every list of cells is in the order of the test rows."""
    runs = leaderboard.runs
    rows = runs[0].rows
    labels = list(dict.fromkeys(label for run in runs for label in run.labels))
    image_indices = {digest: index for index, digest in enumerate(images.urls)}
    context = [_build_field("Context", "", rows[CONTEXT_COLUMN.name])] if rows[CONTEXT_COLUMN.name].any() else []
    return {
        "labels": labels,
        "noAnswer": NO_ANSWER,
        "gold": runs[0].gold.tolist(),
        "columns": {name: _truncate_cells(rows[name]) for name in ("key", "id", "text", "target")},
        "imageIndices": [
            image_indices.get(digest, MISSING_IMAGE) if digest else None for digest in rows["image_digest"]
        ],
        "fields": [*context, *_build_column_fields(leaderboard), *_build_reply_fields(leaderboard)],
        "systems": [_build_system_data(name, run, labels) for name, run in leaderboard.runs_by_name.items()],
        "explanations": explanations,
    }


def _truncate_cells(cells: pd.Series) -> list[str]:
    return [
        f"{cell[:MAX_TEXT_LENGTH]} […{len(cell) - MAX_TEXT_LENGTH:,} more characters are not in this report]"
        if len(cell) > MAX_TEXT_LENGTH
        else cell
        for cell in cells.fillna("").tolist()
    ]


def _build_field(title: str, source: str, cells: pd.Series) -> dict[str, Any]:
    return {"title": title, "source": source, "cells": _truncate_cells(cells)}


def _build_column_fields(leaderboard: Leaderboard) -> list[dict[str, Any]]:
    """Return a field for each distinct content of a generated or input column, with its LLM and its readers."""
    headers: dict[tuple[str, ...], str] = {}
    authors, readers = defaultdict(list), defaultdict(list)
    for summary, run in zip(leaderboard.systems, leaderboard.runs, strict=True):
        input_names = [column.column for column in summary.inputs if column.column not in POST_COLUMNS]
        for name in dict.fromkeys([*input_names, *get_generated_columns()]):
            if name not in run.rows or not any(cells := tuple(run.rows[name].fillna("").tolist())):
                continue
            headers.setdefault(cells, run.record.data.headers.get(name, name))
            if name in summary.provenance:
                authors[cells].append(summary.provenance[name].describe())
            if name in input_names:
                readers[cells].append(summary.name)

    def describe_source(cells: tuple[str, ...]) -> str:
        author = f"written by {' and '.join(dict.fromkeys(authors[cells]))}" if authors[cells] else "no LLM recorded"
        return f"{author}; read by {', '.join(readers[cells])}" if readers[cells] else author

    contents = sorted(headers, key=headers.__getitem__)
    return [_build_field(headers[cells], describe_source(cells), pd.Series(cells)) for cells in contents]


def _build_reply_fields(leaderboard: Leaderboard) -> list[dict[str, Any]]:
    return [
        _build_field(f"Reply of {name}", f"written by {get_model_name(run)}", run.predictions["llm_reply"])
        for name, run in leaderboard.runs_by_name.items()
        if isinstance(run.system, ZeroShotSystem) and run.system.uses_cot
    ]


def _build_system_data(name: str, run: Run, labels: list[str]) -> dict[str, Any]:
    """Return a run's predictions as indices into `labels`, with their confidence and the seeds that are correct."""
    predicted = compute_ensemble_predictions(run)
    data: dict[str, Any] = {
        "name": name,
        "title": format_ensemble_name(name, run),
        "predictions": np.array([*map(labels.index, run.labels), ABSTENTION])[predicted].tolist(),
    }
    if run.probabilities is not None:
        data["confidence"] = run.probabilities.mean(0)[np.arange(len(predicted)), predicted].round(2).tolist()
    if len(run.predicted) > 1:
        data |= {"seedCount": len(run.predicted), "correctSeedCounts": (run.predicted == run.gold).sum(0).tolist()}
    if gate_columns := [column for column in run.predictions if column.startswith(GATE_COLUMN_PREFIX)]:
        gates = run.predictions.groupby("key")[gate_columns].mean().astype(float).round(2)
        data["gates"] = {column.removeprefix(GATE_COLUMN_PREFIX): gates[column].tolist() for column in gate_columns}
    return data
