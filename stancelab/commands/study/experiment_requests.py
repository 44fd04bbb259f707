"""The steps of an experiment that send requests to LLMs. One budget limits all of them together."""

from dataclasses import replace

from stancelab.cache import Cache
from stancelab.commands.cascade import LLMOptions, LLMVoter
from stancelab.commands.combination import CombineOptions
from stancelab.commands.study.experiment_file import CombineSection, Experiment, SystemSection
from stancelab.commands.zeroshot import ZeroshotResult, zeroshot
from stancelab.data import Posts
from stancelab.llm.budget import Budget, resolve_budget
from stancelab.llm.runner import OVER_BUDGET_REASON
from stancelab.reasoning.annotator import Annotator
from stancelab.reasoning.assignments import TaskAssignment, assign_tasks
from stancelab.reasoning.columns import fill_columns
from stancelab.reasoning.plan import GenerationPlan
from stancelab.reasoning.stats import GenerationStats
from stancelab.utils.errors import InputError, StancelabError
from stancelab.utils.files import PathLike


class LLMSteps:
    """Generates an experiment's columns, and collects the verdicts of its zero-shot and its combined systems.

    Attributes:
        failure_count: The number of requests that have failed.
    """

    def __init__(
        self, experiment: Experiment, cache: Cache, budget: Budget, runs: PathLike, ray_address: str | None
    ) -> None:
        self.experiment, self.cache, self.runs, self.ray_address = experiment, cache, runs, ray_address
        self._llms = [section.resolve_llm() for section in experiment.llm_sections]
        try:
            self.budget = resolve_budget(budget, self._llms)
        except InputError as error:
            error.add_note("In a study, set price_in and price_out in the llm_settings of each section with that LLM.")
            raise
        self.failure_count = 0
        self._annotator = Annotator.from_assignments(self._assign_tasks(), cache=cache)

    def list_unpriced_llms(self) -> list[str]:
        """Return the names of the paid LLMs that the costs exclude. If no LLM has prices, no cost is shown at all."""
        if not any(llm.has_prices for llm in self._llms):
            return []
        return sorted({llm.name for llm in self._llms if llm.is_paid_service and not llm.has_prices})

    def preview_columns(self, posts: Posts) -> tuple[Posts, str]:
        """Return `posts` with the generated columns, and the step's line in the plan. No request is sent.

        Unless all replies are cached, the columns have placeholder text, which lets the later steps be validated.
        """
        plan = self._plan_generation(posts, Budget(cache_only=True))
        line = f"generate {', '.join(plan.assignments)}: {format_estimate(plan.estimate())}"
        if plan.pending_count:
            return posts.with_columns(dict.fromkeys(plan.assignments, posts.rows["key"])), line
        self._annotator.run(plan)
        return fill_columns(plan), line

    def generate_columns(self, posts: Posts) -> Posts:
        """Return `posts` with the columns of every `[[generate]]` section."""
        plan = self._plan_generation(posts, self.budget)
        with self._annotator:
            self.record_stats(self._annotator.run(plan))
        return fill_columns(plan)

    def run_zeroshot(self, posts: Posts, section: SystemSection, dry_run: bool) -> ZeroshotResult:
        if self.experiment.cv_folds and not section.eval_split:  # Cross-validation reserves no test rows.
            posts = replace(posts, rows=posts.rows.replace({"split": {"test": "dev"}}).assign(is_leaked=False))
        result = zeroshot(
            posts,
            section.resolve_llm(self.ray_address),
            cot=section.cot,
            text_only=section.text_only,
            samples=section.samples,
            prompt=section.prompt,
            num_fewshot=section.num_fewshot,
            eval_split=self.experiment.get_scored_split(section),
            name=section.name,
            max_cost=self.budget,
            dry_run=dry_run,
            cache=self.cache,
            runs=self.runs,
        )
        self.record_stats(result)
        return result

    def create_combine_options(self, section: CombineSection) -> CombineOptions:
        return CombineOptions(
            llm=section.resolve_llm(self.ray_address) if section.llm else None,
            verdict_columns=section.verdicts,
            rule=section.rule,
            cot=section.cot,
            text_only=section.text_only,
            samples=section.samples,
            prompt=section.prompt,
            max_cost=self.budget,
            name=section.name,
        )

    def create_voter(self, posts: Posts, options: CombineOptions) -> tuple[LLMVoter, str]:
        """Return the voter on the rows that a combination reads, and its name."""
        posts = posts.where(posts.rows["split"].isin(["dev", "test"] if options.requires_dev_rows else ["test"]))
        spec, name = options.create_voter_spec(posts)
        return LLMVoter(spec, posts, LLMOptions(self.cache, options.llm, {}, {}, self.budget)), name

    def cache_votes(self, posts: Posts, options: CombineOptions) -> None:
        """Send a combination's requests in advance, so that no LLM is loaded while encoders occupy the device."""
        voter, _ = self.create_voter(posts, options)
        *_, stats = voter.vote(voter.posts.rows.index)
        self._check_limit(stats)

    def record_stats(self, stats: GenerationStats) -> None:
        self._check_limit(stats)
        self.failure_count += stats.failed

    def _plan_generation(self, posts: Posts, budget: Budget) -> GenerationPlan:
        return self._annotator.create_plan(posts, self._annotator.select_cells(posts), max_cost=budget)

    def _check_limit(self, stats: GenerationStats) -> None:
        """Stop at the cost limit, since a system that lacks some of its replies would not be comparable."""
        if unsent_count := sum(failure.reason == OVER_BUDGET_REASON for failure in stats.failures):
            raise StancelabError(
                f"The study stopped at its cost limit of {self.budget.limit:g}, with {unsent_count:,} requests of the "
                "current step unsent. Its replies are cached. To resume it, raise --max-cost, which covers what the "
                "study has already spent too."
            )

    def _assign_tasks(self) -> list[TaskAssignment]:
        assignments = {}
        for section in self.experiment.generate:
            for assignment in assign_tasks(
                section.resolve_llm(self.ray_address),
                section.tasks,
                {},
                section.prompts,
                {},
                output_column=section.output_column,
                question=section.question,
                answers=section.answers,
                text_only=section.text_only,
            ):
                if (column := assignment.task.name) in assignments:
                    raise InputError(
                        f"The column {column} must be in only one [[generate]] section. Set `output_column` in one."
                    )
                assignments[column] = assignment
        return list(assignments.values())


def format_estimate(stats: GenerationStats) -> str:
    """Return the number of requests that a step has left, with their maximum cost if the LLM has prices."""
    estimate = stats.estimate
    cost = f", for at most {estimate.cost:,.4f}" if estimate and estimate.cost else ""
    return f"{estimate.to_generate if estimate else 0:,} requests to make{cost}"
