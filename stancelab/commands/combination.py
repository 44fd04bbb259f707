"""Fit and save the combination of a trained run with an LLM's verdicts."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stancelab.cache import Cache
from stancelab.commands.cascade import LLMOptions, LLMVoter
from stancelab.commands.loading import create_predictor
from stancelab.commands.training.fitting import link_unit
from stancelab.data import Posts
from stancelab.data.identity import get_group_ids
from stancelab.evaluation.cascade import CascadeCurve, compute_cascade_curve
from stancelab.evaluation.ensemble import RULES, EnsembleRule
from stancelab.fusion.resources import SharedResources
from stancelab.llm import LLM
from stancelab.llm.budget import CostLimit
from stancelab.llm.cost import Usage
from stancelab.llm.template import Template
from stancelab.reasoning.stats import Estimate, GenerationStats
from stancelab.reasoning.zeroshot import create_verdict_assignment, get_system_name
from stancelab.runs.layout import (
    SEEN_ROWS_FILE,
    get_model_probability_columns,
    get_probability_columns,
    get_run_directory,
)
from stancelab.runs.record import read_run_record
from stancelab.runs.run import Run
from stancelab.runs.seen import restore_splits
from stancelab.runs.store import check_runs_directory, save_run
from stancelab.runs.systems import (
    ColumnVoterSpec,
    CombinedSystem,
    LLMVoterSpec,
    PromptRecord,
    TrainedSystem,
    VoterSpec,
)
from stancelab.utils.errors import InputError, format_unknown_name
from stancelab.utils.files import PathLike, compute_digest


@dataclass(frozen=True, kw_only=True)
class CombineOptions:
    """The source of the verdicts and the ensemble rule. `combine` documents the fields."""

    llm: str | LLM | None = None
    llm_settings: Mapping[str, Any] = field(default_factory=dict)
    verdict_columns: Sequence[str] = ()
    rule: str = "weighted"
    cot: bool = False
    text_only: bool = False
    samples: int = 1
    prompt: PathLike | Template | None = None
    max_cost: CostLimit = None
    name: str | None = None

    @property
    def requires_dev_rows(self) -> bool:
        return self.rule == "weighted"

    def check(self, protocol: str, is_cross_validated: bool) -> None:
        """Raise an `InputError` if these options are inconsistent, or do not suit the trained run."""
        if self.rule not in RULES:
            raise InputError(format_unknown_name("rule", self.rule, RULES))
        has_llm_options = self.cot or self.text_only or self.prompt or self.samples != 1
        if bool(self.llm) == bool(self.verdict_columns) or (self.verdict_columns and has_llm_options):
            raise InputError("Pass either --llm, with any of its options, or --verdicts COLUMNS.")
        if self.requires_dev_rows and protocol == "unseen-target":
            raise InputError("--rule weighted would fit on the dev labels of the unseen targets. Use --rule confident.")
        if self.requires_dev_rows and is_cross_validated:
            raise InputError("--rule weighted is fitted on dev rows, which --cv-folds tests on. Use --rule confident.")

    def create_voter_spec(self, posts: Posts) -> tuple[VoterSpec, str]:
        """Return the verdicts' source and its display name. Columns get no provenance, so no cell is generated."""
        if not self.llm:
            columns = [column.casefold() for column in self.verdict_columns]
            for column in columns:
                if not posts.has_column(column):
                    raise InputError(format_unknown_name("column", column, posts.headers))
                posts.check_input_column(column)
            return ColumnVoterSpec(columns=columns), f"{'+'.join(columns)} verdicts"
        assignment = create_verdict_assignment(
            self.llm,
            self.llm_settings,
            cot=self.cot,
            text_only=self.text_only,
            samples=self.samples,
            prompt=self.prompt,
        )
        spec = LLMVoterSpec(
            llm_settings=assignment.llm.get_reply_settings(),
            prompt=PromptRecord(name=assignment.task.template.name, text=assignment.task.template.text),
            cot=self.cot,
            text_only=self.text_only,
            sample_count=self.samples,
        )
        return spec, get_system_name(assignment)


class _FittedRule(NamedTuple):
    rule: EnsembleRule
    dev_cascade: CascadeCurve | None = None
    dev_fingerprint: str | None = None


class CombinationJob:
    """Combines a trained run with verdicts on its own dev and test rows. The constructor validates the inputs."""

    def __init__(self, trained_run: Run, posts: Posts, options: CombineOptions, runs: PathLike) -> None:
        self.predictor = create_predictor(trained_run)
        if not isinstance(trained_run.system, TrainedSystem):
            raise InputError(f"{trained_run.directory} is already a combined run. Pass its original trained run.")
        options.check(trained_run.system.protocol, trained_run.is_cross_validated)
        check_runs_directory(runs)
        self.trained_run = trained_run
        self.trained_system = trained_run.system
        self.options = options
        self.runs = runs
        posts = _select_held_out_posts(trained_run, posts, include_dev=options.requires_dev_rows)
        self.voter_spec, voter_name = options.create_voter_spec(posts)
        self.posts = self.predictor.spec.select_valid_posts(posts, skip_bad=False)
        rule_suffix = "" if options.rule == "weighted" else f" ({options.rule})"
        self.name = options.name or f"{trained_run.name} & {voter_name}{rule_suffix}"

    def estimate(self, cache: Cache) -> GenerationStats:
        """Estimate the requests that `run` would send, without sending any."""
        no_requests = GenerationStats(estimate=Estimate(0, 0, 0, Usage(), None))
        return no_requests + self._create_voter(cache).estimate(self.posts.rows.index)

    def run(self, resources: SharedResources) -> tuple[Run, GenerationStats]:
        """Collect the votes, fit the rule and save the run. No model is loaded if the rule was already fitted."""
        voter = self._create_voter(resources.cache)
        directory = self._get_directory(voter)
        votes, _, stats = voter.vote(self.posts.rows.index)
        if not votes.any():
            reason = f" The first failure: {stats.failures[0].reason}" if stats.failures else ""
            raise InputError(f"No row has a verdict that can be parsed, so there is nothing to combine.{reason}")
        is_dev = self.posts.rows["split"] == "dev"
        fitted = _FittedRule(EnsembleRule(name=self.options.rule))
        if self.options.requires_dev_rows:
            fitted = self._fit_rule(self.posts.where(is_dev), votes[is_dev], directory, resources)

        for unit in self.trained_system.units:
            source = self.trained_run.get_unit_directory(unit)
            link_unit(source, directory / source.name)
        shutil.copy(self.trained_run.directory / SEEN_ROWS_FILE, directory)
        predictions = _combine_predictions(self.trained_run, fitted.rule, votes[~is_dev])
        system, test, split = self._build_system(fitted), self.posts.where(~is_dev), self.trained_run.record.data.split
        has_custom_name = self.options.name is not None
        run = save_run(directory, self.name, system, test, predictions, has_custom_name=has_custom_name, split=split)
        return run, stats

    def _create_voter(self, cache: Cache) -> LLMVoter:
        llm_options = LLMOptions(cache, self.options.llm, {}, self.options.llm_settings, self.options.max_cost)
        return LLMVoter(self.voter_spec, self.posts, llm_options)

    def _get_directory(self, voter: LLMVoter) -> Path:
        unit_names = [unit.directory_name for unit in self.trained_system.units]
        digest = compute_digest(
            [
                unit_names,
                self.posts.compute_fingerprint(),
                self.voter_spec.model_dump(),
                voter.identity,
                self.options.rule,
                *filter(None, [self.options.name]),
            ]
        )
        return get_run_directory(self.runs, self.name, digest)

    def _fit_rule(self, dev: Posts, votes: np.ndarray, directory: Path, resources: SharedResources) -> _FittedRule:
        """Fit the weighted rule, or return the one saved in `directory` if it was fitted on the same inputs."""
        has_verdict = votes.any(1)
        if not has_verdict.any():
            raise InputError("--rule weighted is fitted on the run's dev rows, and none of them has a verdict.")
        group_count = get_group_ids(dev.rows[has_verdict]).nunique()
        input_cells = [dev.get_column(column).tolist() for column in self.trained_system.required_columns]
        fingerprint = compute_digest([votes.tolist(), group_count, input_cells, dev.codebook.model_dump()])
        with suppress(InputError):  # A record that is absent or damaged is written again.
            saved = read_run_record(directory).system
            if isinstance(saved, CombinedSystem) and saved.dev_fingerprint == fingerprint:
                return _FittedRule(saved.ensemble_rule, saved.dev_cascade, fingerprint)

        labels = self.trained_run.labels
        gold = pd.Index(labels).get_indexer(dev.rows["label"])
        probabilities = self.predictor.predict_proba(dev, resources).to_numpy()
        rule = EnsembleRule.fit(probabilities[has_verdict], votes[has_verdict], gold[has_verdict], group_count)
        predicted = rule.predict_proba(probabilities, votes).argmax(1)
        return _FittedRule(rule, compute_cascade_curve(gold, probabilities[None], predicted[None], labels), fingerprint)

    def _build_system(self, fitted: _FittedRule) -> CombinedSystem:
        trained, voter_spec = self.trained_system, self.voter_spec
        if isinstance(voter_spec, ColumnVoterSpec):  # With their provenance, `predict` can generate the columns.
            provenance = {
                name: self.posts.provenance[name] for name in voter_spec.columns if name in self.posts.provenance
            }
            voter_spec = ColumnVoterSpec(columns=voter_spec.columns, provenance=provenance)
        return CombinedSystem(
            model=trained.model,
            use=trained.use,
            protocol=trained.protocol,
            settings=trained.settings,
            seeds=trained.seeds,
            encoder_digests=trained.encoder_digests,
            provenance=trained.provenance,
            units=trained.units,
            parameter_count=trained.parameter_count,
            train_label_counts=trained.train_label_counts,
            train_fraction=trained.train_fraction,
            train_row_count=trained.train_row_count,
            grid_trials=trained.grid_trials,
            voter=voter_spec,
            ensemble_rule=fitted.rule,
            dev_cascade=fitted.dev_cascade,
            dev_fingerprint=fitted.dev_fingerprint,
        )


def _select_held_out_posts(run: Run, posts: Posts, include_dev: bool) -> Posts:
    """Return the test rows of `run`, and its dev rows if `include_dev`, sorted by key."""
    posts = restore_splits(run, posts)
    if run.is_cross_validated:
        posts = replace(posts, rows=posts.rows.assign(split="test", is_leaked=False))
    rows, dev_keys = posts.rows, run.seen_rows.loc[run.seen_rows["split"] == "dev", "key"]
    is_test = (rows["split"] == "test") & rows["key"].isin(run.rows["key"])
    is_dev = (rows["split"] == "dev") & rows["key"].isin(dev_keys)
    if not is_test.any() or posts.where(is_test).compute_fingerprint() != run.record.data.fingerprint:
        raise InputError(
            f"{posts.name} has other test texts, images or labels than {run.name}. Pass the table it was trained on."
        )
    if posts.codebook.names != run.labels:
        raise InputError(f"{run.name} was trained with a different codebook. Pass the same one with --codebook.")
    return posts.where(is_test | is_dev if include_dev else is_test).select_labelled().sort_by_key()


def _combine_predictions(run: Run, rule: EnsembleRule, test_votes: np.ndarray) -> pd.DataFrame:
    """Apply `rule` to each seed's stored test probabilities, and keep those probabilities beside the result."""
    assert run.probabilities is not None
    model_probabilities = run.probabilities.reshape(-1, len(run.labels))
    probabilities = rule.predict_proba(model_probabilities, np.tile(test_votes, (len(run.probabilities), 1)))
    predictions = run.predictions[["seed", "key"]].assign(prediction=np.array(run.labels)[probabilities.argmax(1)])
    predictions[get_probability_columns(run.labels)] = probabilities
    predictions[get_model_probability_columns(run.labels)] = model_probabilities
    return predictions
