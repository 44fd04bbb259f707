"""Draw a probability sample, and test whether given rows are a random one."""

import numpy as np

UNIFORM_FRACTION = 0.5
"""The part of an uncertainty sample that is uniform, which bounds the weight of a confident error."""
MIN_PAIR_RATIO = 1.2
"""Rows were sampled by group if they share groups this many times as often as rows that are drawn one by one."""


def compute_stratum_sizes(strata: np.ndarray, copy_counts: np.ndarray) -> np.ndarray:
    """Return size measures that give each stratum a sample in proportion to the square root of its row count."""
    sizes: np.ndarray = copy_counts / np.sqrt(np.bincount(strata, copy_counts))[strata]
    return sizes


def compute_uncertainty_sizes(predictions: np.ndarray, copy_counts: np.ndarray) -> np.ndarray:
    """Return size measures that grow with the standard deviation of the label under the predicted probabilities."""
    deviations = np.sqrt((1 - (predictions**2).sum(1)).clip(min=0))
    sizes: np.ndarray = copy_counts * (UNIFORM_FRACTION * deviations.mean() + (1 - UNIFORM_FRACTION) * deviations)
    return sizes


def compute_inclusion_probabilities(sizes: np.ndarray, is_eligible: np.ndarray, sample_size: int) -> np.ndarray:
    """Return probabilities in proportion to `sizes`, at most 1, whose sum over the eligible units is `sample_size`.

    A unit that is not eligible gets the probability that an eligible one of its size would have.
    """
    descending_sizes = np.sort(sizes[is_eligible])[::-1]
    remaining_sizes = descending_sizes[::-1].cumsum()[::-1]
    scales = (sample_size - np.arange(sample_size)) / remaining_sizes[:sample_size]  # With 0, 1, ... certain units.
    scale = scales[np.argmax(scales * descending_sizes[:sample_size] <= 1 + 1e-9)]
    probabilities: np.ndarray = np.where(sizes * scale > 1 - 1e-9, 1.0, sizes * scale)
    return probabilities


def draw_sample(probabilities: np.ndarray, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of a sample with these inclusion `probabilities`, in random order.

    The draw is systematic, over units that are shuffled within their `strata`. The sample and each stratum's part of it
    therefore have their expected sizes, up to rounding.
    """
    order = np.lexsort((rng.random(len(strata)), strata))
    points = rng.random() + np.arange(round(probabilities.sum()))
    positions = np.searchsorted(probabilities[order].cumsum(), points, "right").clip(max=len(order) - 1)
    return rng.permutation(order[positions])


def is_sampled_by_group(groups: np.ndarray, is_sampled: np.ndarray) -> bool:
    """Return whether the `is_sampled` rows are concentrated in fewer `groups` than a sample of single rows would be."""
    sampled_pair_count, pair_count = (
        (sizes * (sizes - 1)).sum() for sizes in (np.bincount(groups[is_sampled]), np.bincount(groups))
    )
    return bool(sampled_pair_count > MIN_PAIR_RATIO * is_sampled.mean() ** 2 * pair_count)


def compute_order_p_value(values: list[str], is_selected: np.ndarray) -> float:
    """Test the null hypothesis that the `is_selected` rows come neither first nor last when sorted by `values`."""
    from scipy.stats import mannwhitneyu

    ranks = np.unique(np.array(values, object), return_inverse=True)[1]
    return float(mannwhitneyu(ranks[is_selected], ranks[~is_selected]).pvalue) if ranks.any() else 1.0


def compute_mean_p_value(probabilities: np.ndarray, is_labelled: np.ndarray, groups: np.ndarray) -> float:
    """Test what `compute_sampling_p_value` does, on the mean probabilities alone.

    Only those are the same for out-of-fold predictions as for the average of all folds, which the other rows get.
    """
    from scipy.special import stdtr

    if (degrees_of_freedom := int(groups.max())) == 0 or is_labelled.all():
        return 1.0
    sample, sizes = probabilities[is_labelled], np.bincount(groups)
    variances = np.maximum(sample.var(0), probabilities.var(0)) * (sizes**2).sum() / len(sample) ** 2
    statistics = abs(sample.mean(0) - probabilities.mean(0)) / np.sqrt(variances + 1 / len(sample) ** 2)
    return float(min(1, 2 * len(statistics) * stdtr(degrees_of_freedom, -statistics.max())))


def compute_sampling_p_value(probabilities: np.ndarray, is_labelled: np.ndarray, groups: np.ndarray) -> float:
    """Test the null hypothesis that the `is_labelled` rows are a random sample of rows, or of whole `groups`.

    It compares the sample with all rows on each label's probability, the highest one and the predicted labels, with
    Bonferroni's correction. Ranks keep the test valid for skewed probabilities.
    """
    from scipy.special import bdtr, bdtrc, stdtr

    sample_size, degrees_of_freedom = len(groups), int(groups.max())
    if degrees_of_freedom == 0 or is_labelled.all():
        return 1.0
    p_values, sizes = [], np.bincount(groups)
    for scores in (*probabilities.T, probabilities.max(1)):
        sorted_scores = np.sort(scores)
        ranks = (np.searchsorted(sorted_scores, scores) + np.searchsorted(sorted_scores, scores, "right")) / len(scores)
        residuals = ranks[is_labelled] - (np.bincount(groups, ranks[is_labelled]) / sizes)[groups]
        within_variance = min(ranks.var(), (residuals**2).sum() / max(1, sample_size - len(sizes)))
        variance = (ranks.var() - within_variance) * (sizes**2).sum() / sample_size**2 + within_variance / sample_size
        error = np.sqrt(variance * (1 - is_labelled.mean()) + 1 / sample_size**2)
        p_values.append(2 * stdtr(degrees_of_freedom, -abs(ranks[is_labelled].mean() - ranks.mean()) / error))
    # Ranks miss an oversampled rare label, so each predicted label gets a binomial test, with a trial for each group.
    predictions, group_count = np.eye(probabilities.shape[1])[probabilities.argmax(1)], len(sizes)
    counts, shares = predictions[is_labelled].sum(0) * group_count / sample_size, predictions.mean(0)
    tails = np.minimum(bdtr(np.ceil(counts), group_count, shares), bdtrc(np.floor(counts) - 1, group_count, shares))
    p_values += [*2 * tails]
    return float(min(1, len(p_values) * min(p_values)))
