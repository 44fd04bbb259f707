"""Plan and execute an experiment file."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from stancelab.commands.combination import CombinationJob, CombineOptions
from stancelab.commands.study.experiment_file import Experiment, SystemSection
from stancelab.commands.study.experiment_requests import LLMSteps, format_estimate
from stancelab.commands.study.grid_search import select_best_trials
from stancelab.commands.training.job import GridSelection, TrainingJob
from stancelab.commands.training.plan import Sampling, TrainingPlan
from stancelab.data import Posts, load
from stancelab.data.identity import normalize_target
from stancelab.evaluation.metrics import get_metric_names
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.spec import ModelSpec, parse_seeds
from stancelab.runs.baselines import OVERALL_NAME, PER_TARGET_NAME
from stancelab.utils.errors import InputError, format_list, get_by_name

type SystemRuns = list[tuple[str | None, Path]]
"""Each system's `name` in the file, if it has one, and its run directory."""


@dataclass
class _ModelSearch:
    """The candidates of a grid, how the best one is trained, and what its run is combined with."""

    candidates: list[ModelSpec]
    seeds: list[int]
    sampling: Sampling
    name: str | None
    combinations: list[CombineOptions] = field(default_factory=list, compare=False)


def load_experiment_posts(experiment: Experiment) -> Posts:
    """Return the labelled, valid posts that `[data]` selects."""
    data = experiment.data
    posts = load(data.path, **data.data_options).select_labelled()
    if data.targets:
        spellings = {normalize_target(target): target for target in set(posts.rows["target"])}
        targets = [spellings.get(normalize_target(target), target) for target in data.targets]
        for target in targets:
            get_by_name("target", target, dict.fromkeys(posts.rows["target"]))
        posts = posts.where(posts.rows["target"].isin(targets))
    if not len(posts):
        raise InputError(
            f'{posts.name} has no labelled row. Name its label column with columns = {{ label = "NAME" }}.'
        )
    get_by_name("metric", experiment.metric, dict.fromkeys(get_metric_names(posts.codebook.names)))
    return posts.drop_invalid(posts.find_empty_posts(), posts.find_broken_images(), skip_bad=data.skip_bad)


class ExperimentRunner:
    """Plans and executes the experiment of `llm_steps`. All requests are sent before the first model is trained."""

    def __init__(self, llm_steps: LLMSteps, posts: Posts, resources: SharedResources, saves_weights: bool) -> None:
        self.llm_steps, self.posts, self.resources, self.saves_weights = llm_steps, posts, resources, saves_weights
        self.experiment, self.runs = llm_steps.experiment, llm_steps.runs
        self._zeroshot_sections = [section for section in self.experiment.system if section.llm]
        self._searches = self._create_searches()
        _check_names(self.experiment)

    def describe_plan(self) -> list[str]:
        """Validate every step, and return a line for each with its remaining work. No request is sent."""
        posts, steps = self.posts, self.llm_steps
        lines = [f"{posts.name}: {len(posts):,} labelled rows"]
        if self.experiment.generate:
            posts, line = steps.preview_columns(posts)
            lines.append(line)
        for section in self._zeroshot_sections:
            estimate = format_estimate(steps.run_zeroshot(posts, section, dry_run=True))
            lines.append(f"{section.name or f'zero-shot {section.llm}'}: {estimate}")
        for search in self._searches:
            job = self._create_job(posts, search)
            lines.append(f"{job.name}: {self._describe_trainings(posts, search, job)}")
            for options in search.combinations:
                voter, voter_name = steps.create_voter(job.plan.posts, options)
                estimate = format_estimate(voter.estimate(voter.posts.rows.index))
                lines.append(f"combine {job.name} & {voter_name} ({options.rule}): {estimate}")
        if names := steps.list_unpriced_llms():
            lines.append(f"All costs exclude the sections with {format_list(names)} that set no price_in or price_out.")
        return lines

    def execute_plan(self) -> SystemRuns:
        """Do the remaining work, and return the run of every system."""
        posts, steps = self.posts, self.llm_steps
        if self.experiment.generate:
            posts = steps.generate_columns(posts)
        for search in self._searches:  # A row that one system cannot read is dropped for all of them.
            spec = search.candidates[0].resolve_columns(posts)
            posts = spec.select_valid_posts(posts, self.experiment.data.skip_bad, check_images=False)
        zeroshot_runs = [
            (section.name, result.run)
            for section in self._zeroshot_sections
            if (result := steps.run_zeroshot(posts, section, dry_run=False)).run
        ]
        for search in self._searches:
            for options in search.combinations:
                steps.cache_votes(self._create_plan(posts, search, search.candidates[0]).posts, options)

        system_runs: SystemRuns = []
        for search, job in zip(self._searches, self._select_final_jobs(posts), strict=True):
            trained_run = job.run()
            system_runs.append((search.name, trained_run.directory))
            for options in search.combinations:
                combined_run, stats = CombinationJob(trained_run, posts, options, self.runs).run(self.resources)
                system_runs.append((options.name, combined_run.directory))
                steps.record_stats(stats)
        return [*system_runs, *zeroshot_runs]

    def _create_searches(self) -> list[_ModelSearch]:
        """Create a search for each distinct trained system. Sections that differ only in `combine` share one."""
        searches = []
        for section in self.experiment.system:
            if not section.model:
                continue
            if (search := self._create_search(section, section.model)) not in searches:
                searches.append(search)
            if section.combine:
                options = self.llm_steps.create_combine_options(section.combine)
                options.check(search.candidates[0].protocol, bool(search.sampling.cv_fold_count))
                searches[searches.index(search)].combinations.append(options)
        return searches

    def _create_search(self, section: SystemSection, model: str) -> _ModelSearch:
        experiment = self.experiment
        protocol = section.protocol or experiment.protocol
        return _ModelSearch(
            [ModelSpec.create(model, section.use, point, protocol) for point in section.expand_grid(experiment.set)],
            parse_seeds(section.seeds or experiment.seeds),
            Sampling(section.cv_folds or experiment.cv_folds, section.train_fraction),
            section.name,
        )

    def _create_plan(self, posts: Posts, search: _ModelSearch, spec: ModelSpec) -> TrainingPlan:
        skip_bad = self.experiment.data.skip_bad
        return TrainingPlan.create(spec, posts, skip_bad, check_images=False, sampling=search.sampling)

    def _needs_weights(self, search: _ModelSearch) -> bool:
        return self.saves_weights or any(options.requires_dev_rows for options in search.combinations)

    def _create_job(self, posts: Posts, search: _ModelSearch, selection: GridSelection | None = None) -> TrainingJob:
        return TrainingJob(
            self._create_plan(posts, search, search.candidates[0]),
            search.seeds,
            self.resources,
            self.runs,
            name=search.name,
            saves_weights=self._needs_weights(search),
            selection=selection,
        )

    def _create_trials(self, posts: Posts, search: _ModelSearch) -> list[TrainingJob]:
        """Create a job with the first seed for each candidate, or none if there is only one candidate."""
        if len(search.candidates) == 1:
            return []
        plans = (self._create_plan(posts, search, spec) for spec in search.candidates)
        seeds, saves_weights = search.seeds[:1], self._needs_weights(search)
        return [
            TrainingJob(plan, seeds, self.resources, self.runs, title=search.name, saves_weights=saves_weights)
            for plan in plans
        ]

    def _describe_trainings(self, posts: Posts, search: _ModelSearch, job: TrainingJob) -> str:
        if trials := self._create_trials(posts, search):
            missing_count = sum(len(trial.list_missing_units()) for trial in trials)
            return f"{missing_count} trainings to do in a grid of {len(trials)}, then its best"
        return f"{len(job.list_missing_units(job.saves_weights))} of {len(job.units)} trainings to do"

    def _select_final_jobs(self, posts: Posts) -> list[TrainingJob]:
        """Train each grid's trials, and return a job with all seeds and each fold's best candidate for each search."""
        grids = [self._create_trials(posts, search) for search in self._searches]
        self._train_on_cluster([trial for trials in grids for trial in trials], require_weights=False)
        jobs = [
            self._create_job(posts, search, select_best_trials(trials) if trials else None)
            for search, trials in zip(self._searches, grids, strict=True)
        ]
        self._train_on_cluster(jobs, require_weights=True)
        return jobs

    def _train_on_cluster(self, jobs: list[TrainingJob], require_weights: bool) -> None:
        """Train the missing units on the Ray cluster, if there is one. Otherwise each job trains them when it runs."""
        if address := self.llm_steps.ray_address:
            from stancelab.commands.study.distributed_training import train_on_cluster

            train_on_cluster(jobs, address, require_weights)


def _check_names(experiment: Experiment) -> None:
    """Raise an `InputError` unless each `name` is of one system, and each contrast names two comparable systems."""
    systems: dict[str, object] = dict.fromkeys([OVERALL_NAME, PER_TARGET_NAME])
    splits = {}
    for section in experiment.system:
        combined_name = section.combine.name if section.combine else None
        for name, system in (section.name, section.model_dump(exclude={"combine"})), (combined_name, section):
            if name and systems.setdefault(name, system) != system:
                raise InputError(f"Two systems have the name {name!r}. Each `name` must be unique.")
            splits[name] = experiment.get_scored_split(section)
    for name in filter(None, [experiment.baseline, *chain(*experiment.contrasts)]):
        get_by_name("system name", name, systems)
    for pair in experiment.contrasts:
        if pair[0] == pair[1] or len({splits[name] for name in pair if name in splits}) != 1:
            raise InputError(f"The contrast {list(pair)} needs two different systems that are scored on the same rows.")
