"""`prevalence`: estimate the share of a corpus that takes each stance."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Unpack

import pandas as pd

from stancelab.commands.cascade import LLMOptions
from stancelab.commands.shares.gold_sample import GoldSample, require_gold_rows, select_gold_sample
from stancelab.commands.shares.methods_paragraph import write_methods_paragraph
from stancelab.commands.shares.predictions import CorpusPredictions, predict_with_run, read_predictions
from stancelab.commands.shares.result import PrevalenceResult, check_outputs, write_outputs
from stancelab.data import Data, Posts
from stancelab.data.grouping import Groups, read_groups
from stancelab.data.machine_labels import DEFAULT_PREDICTION_COLUMN, encode_labels
from stancelab.evaluation.prediction_powered import estimate_shares
from stancelab.evaluation.prevalence import Cell, list_differences, list_shares
from stancelab.llm import LLM
from stancelab.llm.options import GenerationOptions, split_options
from stancelab.utils.errors import InputError, split_names
from stancelab.utils.files import PathLike


def prevalence(
    run: PathLike | Data | None = None,
    data: Data | None = None,
    *,
    prediction: str | None = None,
    group_by: str | Iterable[str] = (),
    interval_width: float = 0.1,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    date_format: str | None = None,
    timezone: str = "UTC",
    llm: str | LLM | None = None,
    task_llms: Mapping[str, str | LLM] | None = None,
    max_cost: float | None = None,
    skip_bad: bool = False,
    cache: PathLike = "cache",
    **options: Unpack[GenerationOptions],
) -> PrevalenceResult:
    """Estimate each target's label shares, with 95% intervals, from machine labels and a labelled sample.

    Call it as `prevalence(data, prediction=COLUMN)`, or as `prevalence(run, data)` to predict with a trained model.
    Every row of `data` is counted. The sample is the one that `merge_labels` recorded, or else the labelled rows.

    Args:
        run: A run from `train`, or its directory. If `data` is omitted, this is the corpus.
        data: The corpus.
        prediction: The column of machine labels or of an LLM's replies. Without a run, the default is `prediction`.
        group_by: The columns that divide each target's posts into groups. A date is `"COLUMN:PERIOD"` with `day`,
            `week`, `month`, `quarter` or `year`, or `"COLUMN:YYYY-MM-DD"` for before and from that day. Name `target`
            to compare the targets too.
        interval_width: The width of an interval, from 0 to 1, for which to count the labels that are still needed.
        out: The table of shares to write. Differences go to `NAME.differences.SUFFIX`.
        plot: The figure to write, as PNG, PDF or SVG.
        date_format: The `strptime` format of the date, if it is ambiguous.
        timezone: The time zone of the periods. A time without a UTC offset is taken to be in it.
        llm: The LLM that generates the run's missing columns, as in `predict`.
        task_llms: Another LLM for some columns, by column name.
        max_cost: The maximum cost of all requests.
        skip_bad: Whether to skip the rows that the run cannot read, instead of raising an error.
        cache: The cache directory.
        **options: The options of `load` and the settings of `LLM`.

    Returns:
        The naive and the corrected shares, the differences between groups, and a methods paragraph.

    Raises:
        InputError: If no row is labelled, or labelled rows with no recorded design are evidently not a random sample.

    Example:
        >>> stancelab.prevalence("labelled.csv", prediction="prediction", group_by="platform,date:month").table
    """
    if not 0 < interval_width < 1:
        raise InputError(
            f"--interval-width must be between 0 and 1, such as 0.1 for 10 points; got {interval_width:g}."
        )
    check_outputs(out, plot)
    data_options, llm_settings = split_options(options)
    specs = [spec.casefold() for spec in split_names(group_by)]
    read_cells = partial(read_groups, specs=specs, date_format=date_format, timezone=timezone)

    def check_posts(posts: Posts, is_seen: pd.Series) -> None:
        require_gold_rows(posts, is_seen)
        read_cells(posts)

    if run is None or data is None:
        if (corpus := data if run is None else run) is None:
            raise InputError("prevalence needs data, the corpus.")
        if llm or task_llms or llm_settings:
            raise InputError("The LLM's options apply only to a RUN. To label the corpus, use `zeroshot --out`.")
        predictions = read_predictions(corpus, prediction or DEFAULT_PREDICTION_COLUMN, data_options)
    elif prediction or not isinstance(run, str | os.PathLike):
        raise InputError("Give either a run's directory and data, or data and its column of predictions.")
    else:
        llm_options = partial(
            LLMOptions, llm=llm, task_llms=task_llms or {}, settings=llm_settings, max_cost=max_cost, skip_bad=skip_bad
        )
        predictions = predict_with_run(run, data, data_options, cache, llm_options, check_posts)

    groups = read_cells(predictions.posts)
    result = _estimate_prevalence(predictions, groups, "target" in specs, interval_width)
    result.files = write_outputs(result, groups, out, plot)
    return result


def _estimate_prevalence(
    predictions: CorpusPredictions, groups: Groups, compares_targets: bool, interval_width: float
) -> PrevalenceResult:
    sample, labels = select_gold_sample(predictions), list(predictions.machine.probabilities)
    cells = list(_estimate_cells(sample, encode_labels(predictions.machine.labels, labels).fillna(0), groups))
    compared_columns = [name for name in groups.values if name != "target" or compares_targets]
    differences = list_differences(cells, labels, compared_columns, groups.time_columns)
    return PrevalenceResult(
        [share for cell in cells for share in list_shares(cell, labels, interval_width)],
        int(sample.rows["is_seen"].sum()),
        differences,
        interval_width,
        write_methods_paragraph(predictions, sample, len(differences)),
        int(sample.rows.loc[~sample.rows["is_known"], "post"].nunique()),
    )


def _estimate_cells(sample: GoldSample, predicted_labels: pd.DataFrame, groups: Groups) -> Iterator[Cell]:
    for _, values in groups.values.groupby("target"):
        cells = values.groupby(list(values))
        for (key, rows), estimate in zip(cells, estimate_shares(sample.create_corpus(cells.ngroup())), strict=True):
            naive_shares = predicted_labels.loc[rows.index].mean().to_numpy()
            cell_values = dict(zip(values, key, strict=True))
            yield Cell(cell_values, len(rows), sample.count_gold_rows(rows.index), naive_shares, estimate)
