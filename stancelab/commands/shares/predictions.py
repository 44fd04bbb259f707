"""Get the machine labels that `prevalence` corrects, from a trained run or from a column."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from stancelab.cache import Cache
from stancelab.commands.cascade import LLMOptions
from stancelab.commands.loading import create_predictor, is_export_directory
from stancelab.commands.model_inputs import prepare_posts
from stancelab.commands.run_posts import load_run_posts
from stancelab.data import Codebook, Data, DataOptions, Posts, load
from stancelab.data.annotation.columns import RATER_PREFIX
from stancelab.data.authorship import find_corrected_cells
from stancelab.data.codebook import normalize_label
from stancelab.data.identity import merge_target_spellings
from stancelab.data.machine_labels import MachineLabels, extend_codebook, read_machine_labels
from stancelab.data.stamps import Flag, find_stamps
from stancelab.fusion.resources import SharedResources
from stancelab.runs.run import Run
from stancelab.runs.seen import find_seen_rows, get_seen_labels
from stancelab.runs.systems import CombinedSystem
from stancelab.utils.errors import InputError, format_list, get_by_name
from stancelab.utils.files import PathLike


class CorpusPredictions(NamedTuple):
    """A corpus with a machine's labels.

    Attributes:
        posts: The posts, with the machine's labels as their codebook.
        machine: Its labels and probabilities.
        is_seen: Whether it was trained or tuned on the row's post.
        seen_labels: The distribution of the labels that it was trained on, for those of these rows where that is known.
        source: The run, or the name of the column.
        may_be_out_of_fold: Whether labelled rows may have one fold's prediction, and the others the mean of all folds.
    """

    posts: Posts
    machine: MachineLabels
    is_seen: pd.Series
    seen_labels: pd.DataFrame
    source: Run | str
    may_be_out_of_fold: bool


def read_predictions(data: Data, column: str, data_options: DataOptions) -> CorpusPredictions:
    """Read the machine labels in `column`."""
    posts, name = load(data, **data_options), column.strip().casefold()
    if not posts.has_column(name):
        raise InputError(
            f"{posts.name} has no column {column!r}, only {format_list(list(posts.headers), 20)}. Name the column of "
            "machine labels with --prediction, or write one with `zeroshot --out`."
        )
    if name.startswith(RATER_PREFIX) or posts.headers[name] == posts.headers.get("label"):
        raise InputError(f"--prediction {column} holds people's labels. Name the column of machine labels.")
    is_corrected = find_corrected_cells(posts, name) & (posts.rows["label"] != "")
    if row_numbers := posts.rows.loc[is_corrected, "row"].tolist():
        raise InputError(
            f"The {column} of the labelled row {format_list(row_numbers)} was edited, which would hide the machine's "
            "errors. Run the command that wrote that column again."
        )
    posts = replace(posts, codebook=extend_codebook(posts, [name]))
    machine = read_machine_labels(posts, name)
    is_seen = find_stamps(posts.get_stamps(name), lambda _, flags: Flag.TRAINED_ON in flags)
    is_trained = find_stamps(posts.get_stamps(name), lambda source, _: source.name.startswith("stancelab:")).any()
    return CorpusPredictions(posts, machine, is_seen, machine.probabilities[:0], name, is_trained and not is_seen.any())


def predict_with_run(
    run: PathLike,
    data: Data,
    data_options: DataOptions,
    cache: PathLike,
    create_llm_options: Callable[[Cache], LLMOptions],
    check_posts: Callable[[Posts, pd.Series], None],
) -> CorpusPredictions:
    """Predict with `run`, after passing the posts and which of them it has seen to `check_posts`.

    A cross-validated run has seen no post, because it predicts each one with the models that held it out.
    """
    if is_export_directory(run):
        raise InputError(f"{run} is an exported model, which does not record its training posts. Give its run.")
    saved_run = Run.open(run)
    predictor = create_predictor(saved_run)
    if isinstance(saved_run.system, CombinedSystem):
        raise InputError(f"{saved_run.directory} is a combined run. Give the trained run that it was made from.")
    posts = load_run_posts(run, data, data_options).with_model_codebook(predictor.codebook, predictor.targets)
    posts = _standardize_rows(posts, saved_run.codebook)
    is_seen = find_seen_rows(saved_run, posts.rows)
    check_posts(posts, is_seen)
    with Cache(cache) as open_cache:
        valid_posts, _ = prepare_posts(predictor, posts, create_llm_options(open_cache))
        probabilities = predictor.predict_proba(valid_posts, SharedResources(open_cache))
    posts = replace(posts, rows=posts.rows.loc[probabilities.index])
    is_seen = is_seen[probabilities.index]
    machine = MachineLabels(probabilities.idxmax(axis=1), probabilities.astype(float))
    seen_labels = get_seen_labels(saved_run, posts.rows[is_seen])
    return CorpusPredictions(posts, machine, is_seen, seen_labels, saved_run, saved_run.is_cross_validated)


def _standardize_rows(posts: Posts, codebook: Codebook) -> Posts:
    """Give the labels their names in `codebook`, and each target one spelling."""
    labels = {
        label: label and get_by_name("label", normalize_label(label), codebook.spellings)
        for label in set(posts.rows["label"])
    }
    rows = posts.rows.assign(label=posts.rows["label"].map(labels), target=merge_target_spellings(posts.rows["target"]))
    return replace(posts, rows=rows)
