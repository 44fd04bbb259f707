"""Train the units of a plan, and save them as a run. A unit, which is one fold with one seed, is trained only once."""

import logging
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from stancelab.commands.loading import create_predictor
from stancelab.commands.training.fitting import Unit, check_unit, link_unit, train_unit
from stancelab.commands.training.plan import TrainingPlan
from stancelab.fusion.manifest import write_manifest
from stancelab.fusion.records import TrainingCallback
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec
from stancelab.runs.label_issues import save_label_issues
from stancelab.runs.layout import PREDICTIONS_FILE, WEIGHTS_FILE, get_run_directory
from stancelab.runs.record import RUN_RECORD_FILE, UNIT_RESULT_FILE, read_unit_result
from stancelab.runs.run import Run, read_parquet
from stancelab.runs.store import count_labels_by_target, parse_run_name, save_run, save_seen_rows
from stancelab.runs.systems import GridTrial, TrainedSystem, UnitResult
from stancelab.utils.errors import InputError
from stancelab.utils.files import PathLike, check_writable, compute_digest

logger = logging.getLogger(__name__)


class GridSelection(NamedTuple):
    """The plan that a grid search selected for each fold, by the fold's name, and the score of every trial."""

    plans: dict[str, TrainingPlan]
    trials: list[GridTrial]


class TrainingJob:
    """A plan with its seeds, and the run directory that its units are written to.

    `name` replaces the run's default name, and `title` replaces that name in the log alone. `selection` is the
    outcome of a grid search, if there was one.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        seeds: list[int],
        resources: SharedResources,
        runs: PathLike,
        callback: TrainingCallback | None = None,
        *,
        name: str | None = None,
        title: str | None = None,
        saves_weights: bool = True,
        selection: GridSelection | None = None,
    ) -> None:
        self.plan, self.seeds, self.resources, self.callback = plan, seeds, resources, callback
        self.has_custom_name, self.saves_weights = name is not None, saves_weights
        self.grid_trials = selection.trials if selection else []
        plans = [selection.plans[fold.name] if selection else plan for fold in plan.folds]
        variants = {fold_plan.fingerprint: fold_plan.spec for fold_plan in plans}
        has_images = any(posts.select_labelled("train").rows["image"].any() for posts in plan.partitions)
        encoders = {key: spec.compute_encoder_digests(has_images, resources.cache) for key, spec in variants.items()}
        digests = [compute_digest([fold_plan.fingerprint, encoders[fold_plan.fingerprint]]) for fold_plan in plans]
        self.settings = get_shared_items([spec.settings.model_dump() for spec in variants.values()])
        self.encoder_digests = get_shared_items(list(encoders.values()))
        if len(variants) == 1:
            spec, self.fingerprint, digest = plans[0].spec, plans[0].fingerprint, digests[0]
        else:
            spec = ModelSpec.create(plan.spec.model, plan.spec.use, self.settings, plan.spec.protocol)
            self.fingerprint = digest = compute_digest(digests)
        self.name = spec.name + plan.sampling.name_suffix if name is None else parse_run_name(name)
        self.title = title or self.name
        identity = [digest, seeds, self.name] if self.has_custom_name else [digest, seeds]
        self.directory = get_run_directory(runs, self.name, compute_digest(identity))
        check_writable(self.directory / RUN_RECORD_FILE)
        self.units = [
            Unit(
                fold_plan.spec,
                encoders[fold_plan.fingerprint],
                fold,
                seed,
                self.directory / f"seed-{seed}-{compute_digest([fold_digest, fold.name])[:12]}",
                title=self.title,
                keeps_features=seed == seeds[0] and not fold.index,
                saves_weights=saves_weights,
            )
            for seed in seeds
            for fold, fold_plan, fold_digest in zip(plan.folds, plans, digests, strict=True)
        ]

    def list_missing_units(self, require_weights: bool = False) -> list[Unit]:
        """Return the units that no run has an intact result of, including the weights if `require_weights`."""
        return [unit for unit in self.units if not self._find_finished_unit(unit, require_weights)]

    def fit(self, require_weights: bool = False) -> list[UnitResult]:
        """Train the missing and the damaged units, and return the result of every unit. This does not save a run.

        A unit is written on a background thread while the next is trained.
        """
        with ThreadPoolExecutor(max_workers=1) as writer:
            pending_write: Future[None] | None = None
            for unit in self.units:
                if source := self._find_finished_unit(unit, require_weights):
                    if source != unit.directory:
                        link_unit(source, unit.directory)
                    continue
                trained_unit = train_unit(unit, self.resources, self.callback)
                previous_write, pending_write = pending_write, writer.submit(trained_unit.save)
                del trained_unit
                if previous_write:
                    previous_write.result()
            if pending_write:
                pending_write.result()
        return [read_unit_result(unit.directory) for unit in self.units]

    def delete_weights(self, fold_names: Collection[str]) -> None:
        """Delete the weights, but not the scores, of these folds, unless this job was saved as a run."""
        if not (self.directory / RUN_RECORD_FILE).exists():
            for unit in self.units:
                if unit.fold.name in fold_names:
                    (unit.directory / WEIGHTS_FILE).unlink(missing_ok=True)

    def run(self) -> Run:
        """Train the missing units, and save the run."""
        system, posts = self._build_system(self.fit(self.saves_weights)), self.plan.posts
        predictions = pd.concat(read_parquet(unit.directory / PREDICTIONS_FILE) for unit in self.units)
        save_seen_rows(self.directory, posts if system.cv_fold_count else self.plan.partitions[0])
        test, split = posts.select_labelled("test"), "labelled" if system.cv_fold_count else "test"
        run = save_run(
            self.directory, self.name, system, test, predictions, has_custom_name=self.has_custom_name, split=split
        )
        write_manifest(create_predictor(run), run.directory)  # It lets `from_pretrained` load the run.
        if run.is_cross_validated:
            save_label_issues(run, posts)
        return run

    def _build_system(self, results: list[UnitResult]) -> TrainedSystem:
        posts, spec, sampling = self.plan.posts, self.plan.spec, self.plan.sampling
        train_sets = [partition.select_labelled("train") for partition in self.plan.partitions]
        provenance = {column: posts.provenance[column] for column in spec.use if column in posts.provenance}
        return TrainedSystem(
            model=spec.model,
            use=list(spec.use),
            protocol=spec.protocol,
            settings=self.settings,
            seeds=self.seeds,
            encoder_digests=self.encoder_digests,
            provenance=provenance,
            training_fingerprint=self.fingerprint,
            units=[self._add_fold_settings(*pair) for pair in zip(self.units, results, strict=True)],
            parameter_count=results[0].parameter_count,
            seconds_per_post=fmean(result.seconds_per_post for result in results),
            tokens_per_post=sum(entry.tokens_per_post for entry in provenance.values()) if provenance else None,
            train_label_counts=count_labels_by_target(posts if sampling.cv_fold_count else train_sets[0]),
            train_fraction=sampling.train_fraction,
            train_row_count=round(fmean(map(len, train_sets))),
            grid_trials=self.grid_trials,
        )

    def _add_fold_settings(self, unit: Unit, result: UnitResult) -> UnitResult:
        digests = {role: digest for role, digest in unit.encoder_digests.items() if role not in self.encoder_digests}
        settings = unit.spec.settings.model_dump(exclude=set(self.settings))
        return result.model_copy(update={"fold_settings": settings, "fold_encoder_digests": digests})

    def _find_finished_unit(self, unit: Unit, require_weights: bool) -> Path | None:
        """Return the directory in which `unit` is finished and intact: in this run or, failing that, in another."""
        required_files = [UNIT_RESULT_FILE, WEIGHTS_FILE] if require_weights else [UNIT_RESULT_FILE]
        for directory in dict.fromkeys([unit.directory, *self.directory.parent.glob(f"*/{unit.directory.name}")]):
            if not all((directory / name).exists() for name in required_files):
                continue
            try:
                check_unit(unit, directory, require_weights)
            except InputError as error:
                logger.warning(f"A stored model is not reused. {error}")
            else:
                return directory
        return None


def get_shared_items[T](dicts: Sequence[dict[str, T]]) -> dict[str, T]:
    """Return the items that are equal in all of `dicts`."""
    return {key: value for key, value in dicts[0].items() if all((key, value) in other.items() for other in dicts)}
