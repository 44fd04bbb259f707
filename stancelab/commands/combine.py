"""The `combine` command, which saves a trained model and an LLM's verdicts as one system."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from stancelab.cache import Cache
from stancelab.cache.temporary import open_temporary_cache
from stancelab.commands.combination import CombinationJob, CombineOptions
from stancelab.data import Data, load
from stancelab.evaluation.cascade import CascadeCurve
from stancelab.evaluation.metrics import Metrics
from stancelab.fusion.resources import SharedResources
from stancelab.llm import LLM
from stancelab.llm.options import GenerationOptions, split_options
from stancelab.llm.template import Template
from stancelab.reasoning.stats import Estimate, GenerationStats
from stancelab.runs.run import Run
from stancelab.runs.systems import CombinedSystem
from stancelab.utils.errors import InputError, split_names
from stancelab.utils.files import PathLike


@dataclass
class CombineResult:
    """A combined run. It can be passed wherever a run's path is expected.

    Attributes:
        name: The system's name.
        stats: The counts and the cost of the LLM's requests.
        run: The run's directory, or None in a dry run.
        metrics: The metrics on the test rows, averaged over seeds.
        dev_cascade: The dev metrics for each share of posts sent to the LLM, if the rule is `weighted`. Its
            `select_share` gives a value for the `llm_share` of `predict`.
    """

    name: str
    stats: GenerationStats = field(repr=False)
    run: Path | None = None
    metrics: Metrics = field(default_factory=dict)
    dev_cascade: CascadeCurve | None = field(default=None, repr=False)

    @property
    def failed(self) -> int:
        """The number of rows whose request failed, and which therefore have the model's own prediction."""
        return self.stats.failed

    @property
    def estimate(self) -> Estimate | None:
        """The requests and their cost, in a dry run."""
        return self.stats.estimate

    def __fspath__(self) -> str:
        if self.run is None:
            raise InputError(f"{self.name} was combined with dry_run=True, so it has no run directory.")
        return str(self.run)

    def to_dict(self) -> dict[str, Any]:
        """Return what `combine --json` prints."""
        return self.stats.to_dict() | {
            "run": str(self.run) if self.run else None,
            "name": self.name,
            "metrics": self.metrics,
            "dev_cascade": self.dev_cascade.model_dump() if self.dev_cascade else None,
        }


def combine(
    run: PathLike,
    data: Data,
    llm: str | LLM | None = None,
    *,
    verdicts: str | Iterable[str] = (),
    rule: str = "weighted",
    cot: bool = False,
    text_only: bool = False,
    samples: int = 1,
    prompt: PathLike | Template | None = None,
    max_cost: float | None = None,
    dry_run: bool = False,
    cache: PathLike = "cache",
    runs: PathLike = "runs",
    **options: Unpack[GenerationOptions],
) -> CombineResult:
    """Combine a trained run with an LLM's verdicts, evaluate it on the test rows, and save it as a run for `predict`.

    Args:
        run: A trained run.
        data: The table that the run was trained on.
        llm: The LLM that gives a verdict on each dev and test row, as in `zeroshot`.
        verdicts: Instead of `llm`, the columns that hold an LLM's replies. Each column is one vote.
        rule: `weighted` fits the weights of the model and the LLM on the dev rows, `confident` selects the more
            confident of the two, and `llm` selects the LLM's verdict.
        cot: Whether the LLM reasons before its verdict.
        text_only: Whether to omit the images from the LLM's prompts.
        samples: The number of replies that vote on each row.
        prompt: A prompt template, or its file, to use instead of the default.
        max_cost: The maximum cost of all requests.
        dry_run: Only estimate the requests and their cost. Nothing is sent or written.
        cache: The cache directory.
        runs: The directory under which the run is saved.
        **options: The options of `load` and the settings of `LLM`.

    Returns:
        The combined run, or the `estimate` of a dry run.

    Example:
        >>> llm = "vllm:Qwen/Qwen2.5-VL-7B-Instruct"
        >>> combined = stancelab.combine(stancelab.train("posts.csv", use="none"), "posts.csv", llm)
        >>> stancelab.predict(combined, "new.csv", llm=llm, llm_share=combined.dev_cascade.select_share())
    """
    data_options, llm_settings = split_options(options)
    combine_options = CombineOptions(
        llm=llm,
        llm_settings=llm_settings,
        verdict_columns=split_names(verdicts),
        rule=rule,
        cot=cot,
        text_only=text_only,
        samples=samples,
        prompt=prompt,
        max_cost=max_cost,
    )
    job = CombinationJob(Run.open(run), load(data, **data_options), combine_options, runs)
    with open_temporary_cache() if dry_run and not Path(cache).expanduser().exists() else Cache(cache) as open_cache:
        if dry_run:
            return CombineResult(job.name, job.estimate(open_cache))
        saved, stats = job.run(SharedResources(open_cache))
    assert isinstance(saved.system, CombinedSystem)
    return CombineResult(saved.name, stats, saved.directory, saved.metrics, saved.system.dev_cascade)
