"""Measure the coverage and the width of the prevalence intervals over repeated samples from fixed corpora.

python -m benchmarks.prevalence tweet-stance:DIR
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from benchmarks.common import create_parser, write_results
from stancelab import load
from stancelab.data.machine_labels import read_machine_labels
from stancelab.evaluation import sampling
from stancelab.evaluation.prediction_powered import Corpus, estimate_shares
from stancelab.evaluation.share_intervals import compute_difference_interval

COMMON_SHARES, RARE_SHARES = (0.5, 0.3, 0.2), (0.6, 0.38, 0.02)
ROW_COUNT = 5000


class Scenario(NamedTuple):
    """A corpus with all its labels, and how it is sampled.

    `method` is one of those of `sample`, `two rounds` (random, then stratified) or `threads` (whole threads, with no
    recorded design). Copies of a post share an index in `posts`.
    """

    labels: np.ndarray
    predictions: np.ndarray
    sample_size: int
    method: str = "random"
    cells: np.ndarray | None = None
    posts: np.ndarray | None = None
    threads: np.ndarray | None = None


def simulate_verdicts(rng: np.random.Generator, labels: np.ndarray, accuracy: float | np.ndarray) -> np.ndarray:
    """Return one-hot predictions that are right with the probability `accuracy`."""
    errors = (labels + rng.integers(1, 3, len(labels))) % 3
    return np.eye(3)[np.where(rng.random(len(labels)) < accuracy, labels, errors)]


def simulate_probabilities(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """Return overconfident probabilities that are biased toward the last label."""
    return softmax(2 * (2 * np.eye(3)[labels] + rng.normal(size=(len(labels), 3)) + [0, 0, 0.7]), 1)


def create_simulated_scenarios(rng: np.random.Generator) -> Iterator[tuple[str, Scenario]]:
    labels, rare_labels = (rng.choice(3, ROW_COUNT, p=shares) for shares in (COMMON_SHARES, RARE_SHARES))
    verdicts, rare_verdicts = simulate_verdicts(rng, labels, 0.9), simulate_verdicts(rng, rare_labels, 0.9)
    for sample_size in (30, 100, 300):
        yield f"90% right, {sample_size} labels", Scenario(labels, verdicts, sample_size)
    yield "uninformative", Scenario(labels, simulate_verdicts(rng, labels, 1 / 3), 100)
    yield "90% right, a 2% class", Scenario(rare_labels, rare_verdicts, 300)
    yield "90% right, a 2% class, stratified", Scenario(rare_labels, rare_verdicts, 300, "stratified")
    yield "90% right, two rounds", Scenario(labels, verdicts, 300, "two rounds")
    for method in ("random", "uncertainty"):
        yield f"biased probabilities, {method}", Scenario(labels, simulate_probabilities(rng, labels), 300, method)

    posts = np.repeat(np.arange(ROW_COUNT), rng.zipf(2.2, ROW_COUNT).clip(max=1000))
    yield "90% right, retweets", Scenario(labels[posts], verdicts[posts], 300, posts=posts)

    threads = np.sort(rng.integers(0, 500, ROW_COUNT))
    thread_shares = rng.dirichlet(2 * np.array(COMMON_SHARES), 500)[threads]
    labels = (rng.random((ROW_COUNT, 1)) > thread_shares.cumsum(1)[:, :2]).sum(1)
    verdicts = simulate_verdicts(rng, labels, rng.beta(9, 1, 500)[threads])
    yield "90% right, threads, sampled by post", Scenario(labels, verdicts, 300, threads=threads)
    yield "90% right, threads, sampled by thread", Scenario(labels, verdicts, 400, "threads", threads=threads)


def create_real_scenarios(data: str) -> Iterator[tuple[str, Scenario]]:
    posts = load(data)
    labels = pd.Index(posts.codebook.names).get_indexer(posts.rows["label"])
    predictions = read_machine_labels(posts, "rationale").probabilities.to_numpy()
    for method in ("random", "stratified"):
        yield f"GPT-3.5, {method}", Scenario(labels, predictions, 300, method)
    targets, names = pd.factorize(posts.rows["target"], sort=True)
    yield "GPT-3.5, five groups", Scenario(labels, predictions, 500, cells=targets)
    for index, name in enumerate(names):
        yield f"GPT-3.5, {name}", Scenario(labels[targets == index], predictions[targets == index], 150)


def draw_rows(scenario: Scenario, posts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the inclusion probability of each sampled row, and 0 for the others."""
    if scenario.method == "threads":
        thread_count = scenario.threads.max() + 1
        drawn_threads = rng.choice(thread_count, scenario.sample_size * thread_count // len(posts), replace=False)
        is_drawn = np.isin(scenario.threads, drawn_threads)
        return is_drawn * is_drawn.mean()
    copy_counts = np.bincount(posts)
    predictions = scenario.predictions[copy_counts.cumsum() - 1]
    methods = ["random", "stratified"] if scenario.method == "two rounds" else [scenario.method]
    is_drawn, exclusion_probabilities = np.zeros(len(copy_counts), bool), np.ones(len(copy_counts))
    for method in methods:
        strata = predictions.argmax(1) if method == "stratified" else np.zeros(len(copy_counts), int)
        sizes = sampling.compute_stratum_sizes(strata, copy_counts)
        if method == "uncertainty":
            sizes = sampling.compute_uncertainty_sizes(predictions, copy_counts)
        probabilities = sampling.compute_inclusion_probabilities(sizes, ~is_drawn, scenario.sample_size // len(methods))
        is_drawn[sampling.draw_sample(probabilities * ~is_drawn, strata, rng)] = True
        exclusion_probabilities *= 1 - probabilities
    return (is_drawn * (1 - exclusion_probabilities))[posts]


def measure_intervals(scenario: Scenario, draw_count: int, seed: int) -> dict[str, Any]:
    """Return the coverage of the intervals, and their width relative to that from the same gold rows alone.

    The effective sample ratio compares the squared error with that of as many gold labels alone, drawn at random.
    """
    rng, row_count, one_hot = np.random.default_rng(seed), len(scenario.labels), np.eye(3)[scenario.labels]
    posts = np.arange(row_count) if scenario.posts is None else scenario.posts
    cells = np.zeros(row_count, int) if scenario.cells is None else scenario.cells
    true_shares = np.array([one_hot[cells == cell].mean(0) for cell in range(cells.max() + 1)])
    intervals, errors, difference_intervals = [], [], []
    for _ in range(draw_count):
        probabilities = draw_rows(scenario, posts, rng)
        is_drawn = probabilities > 0
        is_by_thread = scenario.method == "threads" and sampling.is_sampled_by_group(scenario.threads, is_drawn)
        labels, clusters = np.where(is_drawn[:, None], one_hot, np.nan), scenario.threads if is_by_thread else posts
        corpus = Corpus(scenario.predictions, labels, probabilities, np.zeros(row_count, bool), posts, clusters, cells)
        both = estimate_shares(corpus), estimate_shares(corpus._replace(predictions=np.full_like(one_hot, 1 / 3)))
        intervals.append([[estimate.compute_interval() for estimate in estimates] for estimates in both])
        errors.append([estimate.shares for estimate in both[0]] - true_shares)
        difference_intervals.append([compute_difference_interval(other, both[0][0]) for other in both[0][1:]])
    low, high = np.moveaxis(intervals, -2, 0)
    coverage = ((low <= true_shares) & (true_shares <= high)).mean(0)[0]
    width, gold_width = (high - low).mean(0)
    variance_factors = (row_count / scenario.sample_size - 1) / np.bincount(cells)
    random_sample_variance = variance_factors @ (true_shares * (1 - true_shares))
    results = {
        "coverage": coverage.mean(),
        "min_coverage": coverage.min(),
        "max_coverage": coverage.max(),
        "width": width.mean(),
        "width_ratio": width.mean() / gold_width.mean(),
        "max_width_ratio": (width / gold_width).max(),
        "effective_sample_ratio": random_sample_variance.sum() / np.square(errors).mean(0).sum(),
    }
    if cells.any():
        (low, high), differences = np.moveaxis(difference_intervals, -2, 0), true_shares[1:] - true_shares[0]
        results["difference_coverage"] = ((low <= differences) & (differences <= high)).mean()
    return {name: float(value) for name, value in results.items()}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    simulated_scenarios = create_simulated_scenarios(np.random.default_rng(arguments.seed))
    results = {
        name: measure_intervals(scenario, arguments.draws, arguments.seed + index)
        for index, (name, scenario) in enumerate([*create_real_scenarios(arguments.data), *simulated_scenarios])
    }
    write_results("prevalence", results)


if __name__ == "__main__":
    main()
