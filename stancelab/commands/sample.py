"""`sample`: draw a probability sample of the posts, and write it as a blind sheet for raters."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from stancelab.data import Codebook, Data, DataOptions, Posts, load
from stancelab.data.annotation.columns import PROBABILITY_COLUMN, find_drawn_rows, read_ratings
from stancelab.data.annotation.design import SampleDesign, compute_unit_digests
from stancelab.data.annotation.sheet import check_sheet_output, create_sheet_table, write_sheet
from stancelab.data.codebook import DEFAULT_CODEBOOK_NAME
from stancelab.data.grouping import read_groups
from stancelab.data.machine_labels import DEFAULT_PREDICTION_COLUMN, extend_codebook, read_machine_labels
from stancelab.evaluation import sampling
from stancelab.runs.store import check_runs_directory
from stancelab.utils.errors import InputError, format_list, format_unknown_name, split_names
from stancelab.utils.files import PathLike, compute_digest

logger = logging.getLogger(__name__)

SAMPLING_METHODS = ("random", "stratified", "uncertainty")


@dataclass
class SampleResult:
    """A drawn sample.

    Attributes:
        out: The sheet that was written.
        design: The file that records the inclusion probabilities, which `merge_labels` reads.
        description: The method and the seed, in words.
        eligible_posts: The number of distinct posts that the sample was drawn from.
        table: The rows of the sheet, each with its `inclusion_probability`, which the sheet itself omits.
    """

    out: Path
    design: Path
    description: str
    eligible_posts: int
    table: pd.DataFrame = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `sample --json` prints."""
        return {
            "out": str(self.out),
            "design": str(self.design),
            "description": self.description,
            "sample_size": len(self.table),
            "eligible_posts": self.eligible_posts,
        }


def sample_posts(
    data: Data,
    sample_size: int,
    out: PathLike,
    *,
    method: str | None = None,
    stratify_by: str | Iterable[str] = (),
    prediction: str | None = None,
    seed: int = 0,
    date_format: str | None = None,
    timezone: str = "UTC",
    runs: PathLike = "runs",
    **data_options: Unpack[DataOptions],
) -> SampleResult:
    """Draw unlabelled posts for people to label, and write them in random order to a sheet with no machine label.

    Copies of a post are drawn as one, with a probability in proportion to their number.

    Args:
        data: The corpus. For a further round, give the table that `merge_labels` wrote.
        sample_size: The number of distinct posts.
        out: The sheet to write. An xlsx file has the codebook, a dropdown of labels and the images.
        method: `"random"` (the default), `"stratified"`, which oversamples small strata, or `"uncertainty"`, which
            oversamples the posts with uncertain predictions.
        stratify_by: The strata, as `group_by` of `prevalence`. It implies `"stratified"`, whose default strata are the
            predicted labels.
        prediction: The column of machine labels, if it is not `prediction`.
        seed: The random seed. The order of the table's rows has no effect.
        date_format: The `strptime` format of a date in `stratify_by`, if it is ambiguous.
        timezone: The time zone of that date's periods.
        runs: The directory under which the inclusion probabilities are recorded.
        **data_options: The options of `stancelab.load`.

    Returns:
        The paths of the sheet and of the record, and the drawn rows.

    Example:
        >>> stancelab.sample_posts("corpus.csv", 300, "sheet.xlsx", stratify_by="platform").table
    """
    strata_specs, sheet_path = split_names(stratify_by), Path(out).expanduser()
    method = _resolve_method(method, strata_specs)
    check_sheet_output(sheet_path)
    check_runs_directory(runs)
    posts = load(data, **data_options).sort_by_key()
    prediction = prediction or DEFAULT_PREDICTION_COLUMN
    codebook, digests = _resolve_codebook(posts, prediction), compute_unit_digests(posts.rows)
    predicted_posts = replace(posts, codebook=codebook)
    strata = read_groups(posts, strata_specs, date_format, timezone).values
    if method == "stratified" and not strata_specs:
        strata_specs = ["predicted label"]
        strata["predicted label"] = read_machine_labels(predicted_posts, prediction).labels
    units = _list_units(posts, codebook, digests, strata.groupby(list(strata)).ngroup())
    eligible_count = int(units["is_eligible"].sum())
    if not 1 <= sample_size <= eligible_count:
        raise InputError(
            f"--sample-size must be from 1 to {eligible_count:,}, the number of distinct unlabelled posts in "
            f"{posts.name}; got {sample_size:,}."
        )

    description = f"{method}{' by ' if strata_specs else ''}{' and '.join(strata_specs)}, seed {seed}"
    sizes = _compute_sizes(method, units, predicted_posts, prediction)
    probabilities = sampling.compute_inclusion_probabilities(sizes, units["is_eligible"].to_numpy(), sample_size)
    # Another design gets other random numbers, because the samples of a table are combined as independent ones.
    rng = np.random.default_rng(int(compute_digest([description, sample_size, eligible_count]), 16))
    drawn_units = units.iloc[
        sampling.draw_sample(probabilities * units["is_eligible"].to_numpy(), units["stratum"].to_numpy(), rng)
    ]
    design = SampleDesign(
        description=description,
        codebook=codebook,
        inclusion_probabilities=dict(zip(units.index, probabilities.tolist(), strict=True)),
        drawn_posts=drawn_units.index.tolist(),
    )
    table = create_sheet_table(posts.rows.loc[drawn_units["index"]], design)
    design_path = design.write(runs)
    write_sheet(table, codebook, sheet_path)
    table[PROBABILITY_COLUMN] = [design.inclusion_probabilities[digest] for digest in design.drawn_posts]
    return SampleResult(sheet_path, design_path, description, eligible_count, table)


def _resolve_method(method: str | None, strata_specs: list[str]) -> str:
    method = method or ("stratified" if strata_specs else "random")
    if method not in SAMPLING_METHODS:
        raise InputError(format_unknown_name("method", method, SAMPLING_METHODS))
    if strata_specs and method != "stratified":
        raise InputError(f"--stratify-by requires --method stratified, not {method}.")
    return method


def _resolve_codebook(posts: Posts, prediction: str) -> Codebook:
    """Return the declared labels, or else those of the label and prediction columns, or else the default ones."""
    codebook = extend_codebook(posts, filter(posts.has_column, [prediction]))
    if len(codebook.labels) == 1:
        raise InputError(f"{posts.name} has only the label {codebook.names[0]!r}. List all labels in --codebook FILE.")
    if not codebook.labels:
        codebook = Codebook.read_bundled(DEFAULT_CODEBOOK_NAME)
        logger.info(f"The sheet offers the labels {format_list(codebook.names)}. For others, pass --codebook FILE.")
    return codebook


def _list_units(posts: Posts, codebook: Codebook, digests: pd.Series, strata: pd.Series) -> pd.DataFrame:
    """Return the distinct posts of the population by digest, each with the `index` of one of its rows.

    A labelled post is not eligible. It stays in the population if an earlier sample drew it, so that the probabilities
    of all rounds can be combined.
    """
    is_rated = (read_ratings(posts, codebook) != "").any(axis=1)
    posts.where(~is_rated).select_labelled().require_gold_labels()
    rows = pd.DataFrame({"stratum": strata, "is_labelled": is_rated | (posts.rows["label"] != "")})
    units = (
        rows.assign(index=rows.index, was_drawn=find_drawn_rows(posts))
        .groupby(digests)
        .agg(
            index=("index", "first"),
            stratum=("stratum", "first"),
            copy_count=("index", "size"),
            is_labelled=("is_labelled", "any"),
            was_drawn=("was_drawn", "any"),
        )
    )
    if units["is_labelled"].all():
        logger.info(f"Every post of {posts.name} is labelled, so the sample is for a second rating.")
        return units.assign(is_eligible=True)
    return units.assign(is_eligible=~units["is_labelled"])[~units["is_labelled"] | units["was_drawn"]]


def _compute_sizes(method: str, units: pd.DataFrame, posts: Posts, prediction: str) -> np.ndarray:
    """Return the size measure to which each unit's inclusion probability is proportional."""
    copy_counts: np.ndarray = units["copy_count"].to_numpy(float)
    if method == "random":
        return copy_counts
    if method == "stratified":
        return sampling.compute_stratum_sizes(units["stratum"].to_numpy(), copy_counts)
    machine_labels = read_machine_labels(posts, prediction)
    probabilities = machine_labels.probabilities.loc[units["index"]].to_numpy()
    if not machine_labels.has_probabilities or probabilities.max(1).min() == 1:
        raise InputError(
            f"--method uncertainty needs the probabilities of {prediction!r}, which `zeroshot` and `predict` write to "
            "the columns p_LABEL. Use --method stratified."
        )
    return sampling.compute_uncertainty_sizes(probabilities, copy_counts)
