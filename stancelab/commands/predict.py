"""`predict`: label a new table with a saved run or an exported model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from stancelab.cache import Cache
from stancelab.cache.temporary import open_temporary_cache
from stancelab.commands.cascade import LLMOptions, LLMVoter
from stancelab.commands.loading import is_exported_model, open_model
from stancelab.commands.model_inputs import prepare_posts
from stancelab.commands.output_table import check_overwrite
from stancelab.commands.run_posts import load_run_posts
from stancelab.data import Data, Posts
from stancelab.data.authorship import add_results, flag_label_matches
from stancelab.data.stamps import CellSource, Flag, create_stamps
from stancelab.data.tables import check_output
from stancelab.evaluation.cascade import count_rows_in_share, rank_by_uncertainty
from stancelab.evaluation.ensemble import EnsembleRule
from stancelab.fusion.predictor import Predictor
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import should_check_images
from stancelab.llm import LLM
from stancelab.llm.budget import Budget, CostLimit
from stancelab.llm.cost import Usage
from stancelab.llm.options import GenerationOptions, get_llm_name, split_options
from stancelab.reasoning.stats import Estimate, GenerationStats
from stancelab.runs.layout import get_probability_columns
from stancelab.runs.run import Run, select_generated_columns
from stancelab.runs.seen import find_seen_rows
from stancelab.runs.systems import ColumnVoterSpec, CombinedSystem, LLMVoterSpec, VoterSpec
from stancelab.utils.errors import InputError, format_list
from stancelab.utils.files import PathLike

logger = logging.getLogger(__name__)


@dataclass
class PredictResult(GenerationStats):
    """The labelled table. The inherited statistics are those of the generated columns and the LLM's verdicts.

    Attributes:
        labels: The number of predictions of each label.
        sent: The number of posts that were selected for the LLM's verdict, or None if no LLM votes.
        judged: The number of those posts that have a verdict.
        out: The file that was written.
        table: The input with the predictions. It is empty in a dry run.
    """

    labels: dict[str, int] = field(default_factory=dict)
    sent: int | None = None
    judged: int | None = None
    out: Path | None = None
    table: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `predict --json` prints."""
        out = str(self.out) if self.out else None
        return super().to_dict() | {"labels": self.labels, "sent": self.sent, "judged": self.judged, "out": out}


def predict(
    run: PathLike,
    data: Data,
    *,
    out: PathLike | None = None,
    llm: str | LLM | None = None,
    task_llms: Mapping[str, str | LLM] | None = None,
    llm_share: float | None = None,
    llm_budget: float | None = None,
    max_cost: CostLimit = None,
    dry_run: bool = False,
    skip_bad: bool = False,
    cache: PathLike = "cache",
    **options: Unpack[GenerationOptions],
) -> PredictResult:
    """Add `prediction` and a probability for each label to a table, averaged over the model's seeds.

    Cells that the model reads are generated with the prompts and the LLM of its training data if they are missing, or
    were generated before their post changed. A warning names any that come from another LLM or prompt.
    An LLM outside this process is called only if `llm` or `task_llms` names it again.

    Args:
        run: A trained or combined run, an exported model's directory, or its `OWNER/NAME` on the Hugging Face hub.
        data: A table's path, a benchmark's name, a DataFrame or loaded posts.
        out: The file to write the table to.
        llm: The LLM that generates missing columns and gives verdicts.
        task_llms: Another LLM for some columns, by column name.
        llm_share: Send only this share of the posts, from 0 to 1, to the LLM: the most uncertain ones.
        llm_budget: Send only as many of the most uncertain posts as this amount of money covers.
        max_cost: The maximum cost of all requests.
        dry_run: Only estimate the requests and their cost. Nothing is sent or written.
        skip_bad: Whether to skip invalid rows instead of raising an error.
        cache: The cache directory.
        **options: The options of `load` and the settings of `LLM`.

    Returns:
        The table with its predictions, or the `estimate` of a dry run.

    Example:
        >>> stancelab.predict(run, "new.csv", out="labelled.csv").labels
    """
    predictor, combined = open_model(run)
    voter_spec = _select_voter(predictor, combined, llm, llm_share, llm_budget)
    output_path = Path(out) if out else None
    if output_path:
        check_output(output_path)
    data_options, llm_settings = split_options(options)
    posts = load_run_posts(run, data, data_options)
    check_overwrite(data, posts, output_path, skip_bad)
    budget = _create_budget(max_cost, llm_budget)
    needs_temporary_cache = dry_run and not Path(cache).expanduser().exists()
    with open_temporary_cache() if needs_temporary_cache else Cache(cache) as open_cache, budget.track_spending():
        llm_names = _list_llm_names(predictor, combined)
        llm_options = LLMOptions(
            open_cache, llm, task_llms or {}, llm_settings, budget, skip_bad, output_path, llm_names
        )
        posts, stats = prepare_posts(predictor, posts, llm_options, dry_run)
        cascade = None
        if voter_spec:
            if should_check_images(posts, skip_bad):  # The LLM may see images that the model does not read.
                posts = posts.drop_invalid(posts.find_broken_images(), skip_bad=skip_bad)
                stats.skipped = list(posts.skipped)
            cascade = _Cascade(LLMVoter(voter_spec, posts, llm_options), llm_share, llm_budget)
        if dry_run:
            return _estimate_requests(predictor, posts, cascade, stats)

        probabilities = predictor.predict_proba(posts, SharedResources(open_cache))
        result, llm_columns = PredictResult(**vars(stats)), {}
        if cascade:
            sent_rows = cascade.select_rows(posts, probabilities)
            votes, posts, vote_stats = cascade.voter.vote(sent_rows)
            rule = combined.ensemble_rule if combined else EnsembleRule(name="llm")
            probabilities[:] = rule.predict_proba(probabilities.to_numpy(), votes)
            index = probabilities.index
            verdicts = pd.Series(probabilities.columns[votes.argmax(axis=1)], index)[votes.any(axis=1)]
            llm_columns = {"sent_to_llm": pd.Series(index.isin(sent_rows), index, object), "llm_verdict": verdicts}
            result = PredictResult(**vars(stats + vote_stats), sent=len(sent_rows), judged=len(verdicts))
    predictions = probabilities.idxmax(axis=1)
    probabilities.columns = get_probability_columns(predictor.labels)
    columns = {"prediction": predictions, **probabilities, **llm_columns}
    stamps = _stamp_predictions(predictor, posts, predictions, _find_training_posts(run, posts))
    table = add_results(posts, columns, stamps).export(output_path)
    label_counts = {label: int((predictions == label).sum()) for label in predictor.labels}
    return replace(result, labels=label_counts, out=output_path, table=table)


def _create_budget(max_cost: CostLimit, llm_budget: float | None) -> Budget:
    """Return the budget that the generated inputs and the LLM's verdicts share."""
    if isinstance(max_cost, Budget):
        return max_cost
    return Budget(min((limit for limit in (max_cost, llm_budget) if limit is not None), default=None))


def _list_llm_names(predictor: Predictor, combined: CombinedSystem | None) -> frozenset[str]:
    """Return the LLMs that wrote the run's input columns or gave its verdicts."""
    names = {entry.llm_name for entry in predictor.provenance.values()}
    match combined.voter if combined else None:
        case ColumnVoterSpec(provenance=provenance):
            names |= {entry.llm_name for entry in provenance.values()}
        case LLMVoterSpec(llm_settings=llm_settings):
            names.add(llm_settings["name"])
    return frozenset(names)


def _find_training_posts(source: PathLike, posts: Posts) -> pd.Series:
    """Return which `posts` the run `source` was trained or tuned on. An export holds no posts, so it marks none."""
    if is_exported_model(source):
        return pd.Series(False, posts.rows.index)
    return find_seen_rows(Run.open(source), posts.rows)


def _stamp_predictions(
    predictor: Predictor, posts: Posts, predictions: pd.Series, is_trained_on: pd.Series
) -> pd.Series:
    """Return the stamps by which the predictions are recognized if they later serve as labels or in `prevalence`."""
    flags = flag_label_matches(posts, predictions, [Flag.TRAINED_ON if is_seen else 0 for is_seen in is_trained_on])
    return create_stamps(
        CellSource(f"stancelab:{predictor.spec.model}"), Flag(0), posts.rows, predictions.tolist(), flags
    )


@dataclass(frozen=True)
class _Cascade:
    """An LLM's votes, with the limits on the posts that are sent to it."""

    voter: LLMVoter
    share: float | None
    budget: float | None

    def select_rows(self, posts: Posts, probabilities: pd.DataFrame) -> pd.Index:
        """Return the most uncertain rows within the limits. Ties go by key, so the row order has no effect."""
        probabilities = probabilities.loc[posts.sort_by_key().rows.index]
        rows = probabilities.index[rank_by_uncertainty(probabilities.to_numpy())]
        if self.share is not None:
            rows = rows[: count_rows_in_share(self.share, len(rows))]
        return rows if self.budget is None else self.voter.select_within_budget(rows, self.budget)


def _estimate_requests(
    predictor: Predictor, posts: Posts, cascade: _Cascade | None, stats: GenerationStats
) -> PredictResult:
    """Return the result of a dry run. The model runs only if it selects the posts that are sent to the LLM."""
    stats += GenerationStats(estimate=Estimate(0, 0, 0, Usage(), None))
    if not cascade:
        return PredictResult(**vars(stats))
    rows = posts.rows.index
    if cascade.share is not None or cascade.budget is not None:
        with open_temporary_cache() as feature_cache:
            rows = cascade.select_rows(posts, predictor.predict_proba(posts, SharedResources(feature_cache)))
    return PredictResult(**vars(stats + cascade.voter.estimate(rows)), sent=len(rows))


def _select_voter(
    predictor: Predictor,
    combined: CombinedSystem | None,
    llm: str | LLM | None,
    share: float | None,
    budget: float | None,
) -> VoterSpec | None:
    """Validate the LLM's options, and return the source of the verdicts, or None if no LLM votes."""
    voter = combined.voter if combined else None
    generated_inputs = select_generated_columns(predictor.spec.use, predictor.provenance)
    if llm and isinstance(voter, ColumnVoterSpec) and not voter.provenance and not generated_inputs:
        raise InputError(
            f"{predictor.name} reads its verdicts from {format_list(voter.columns)}, and has no prompt to ask an LLM "
            "with. Omit --llm, or use a run from `combine --llm`."
        )
    if share is None and budget is None:
        if llm and not voter and not generated_inputs:
            logger.warning(f"{predictor.name} needs no LLM, so --llm is unused. --llm-share sends it uncertain posts.")
        return voter
    if share is not None and not 0 <= share <= 1:
        raise InputError(f"--llm-share must be a number from 0 to 1, such as 0.25 for a quarter; got {share:g}.")
    if budget is not None and not budget >= 0:
        raise InputError(f"--llm-budget must be 0 or more; got {budget:g}.")
    if generated_inputs:
        raise InputError(
            f"{predictor.name} reads {format_list(generated_inputs)}, which requires an LLM for every post. "
            "To use --llm-share or --llm-budget, train with --use none."
        )
    if voter:
        return voter
    if not llm:
        raise InputError("Name the LLM with --llm; --llm-share and --llm-budget require one.")
    return LLMVoterSpec(llm_settings={"name": get_llm_name(llm)})
