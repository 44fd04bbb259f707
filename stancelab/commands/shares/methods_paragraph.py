"""Describe a prevalence estimate for a paper's methods section, from what the table and the run record."""

import pandas as pd

from stancelab.commands.agreement import measure_agreement
from stancelab.commands.shares.gold_sample import GoldSample
from stancelab.commands.shares.predictions import CorpusPredictions
from stancelab.data import Codebook, Posts
from stancelab.data.annotation.columns import count_votes, find_drawn_rows, find_majority_labels, read_ratings
from stancelab.data.authorship import count_cell_sources
from stancelab.data.hypotheses import create_hypotheses
from stancelab.data.provenance import ColumnProvenance
from stancelab.evaluation.agreement import Agreement
from stancelab.reporting.tables import format_count
from stancelab.runs.run import Run
from stancelab.runs.systems import ModelSystem
from stancelab.utils.errors import format_list
from stancelab.utils.version import __version__

MAX_QUOTED_PROMPT_LENGTH = 600


def write_methods_paragraph(predictions: CorpusPredictions, sample: GoldSample, difference_count: int) -> str:
    """Return a paragraph on the corpus, the model and its prompt, the sample, the agreement and the estimator."""
    posts, source = predictions.posts, predictions.source
    sentences = [
        _describe_corpus(posts),
        _describe_run(source) if isinstance(source, Run) else _describe_column(posts, source),
        *_describe_sample(posts, sample),
        *_describe_raters(posts, sample),
        *_describe_machine_agreement(predictions, sample),
        "Shares were estimated by power-tuned prediction-powered inference (Angelopoulos, Duchi and Zrnic, 2023), with "
        "a coefficient for each pair of predicted and gold labels"
        f"{' and inverse probability weights' if sample.rounds else ''}, in stancelab {__version__}.",
        "The 95% score intervals are for the shares in this corpus.",
    ]
    if difference_count:
        sentences.append(
            "Intervals for differences use Newcombe's square-and-add method, and the simultaneous ones have a "
            f"Bonferroni correction for {difference_count:,} comparisons."
        )
    return " ".join(sentences)


def _quote_all(texts: list[str]) -> str:
    return format_list([f'"{" ".join(text.split())}"' for text in texts], 20)


def _describe_corpus(posts: Posts) -> str:
    targets = sorted(set(posts.rows["target"]) - {""})
    labels = [
        f"{name} ({label.definition})" if label.definition else name for name, label in posts.codebook.labels.items()
    ]
    subject = f" toward {_quote_all(targets)}" if targets else ""
    description = f"The stance of {len(posts):,} posts{subject} was classified as one of: {'; '.join(labels)}."
    if posts.rows.drop_duplicates(["text", "image", "target"]).duplicated(["text", "image"]).any():
        description += " A post counts once for each of its targets."
    return description


def _describe_source(record: ColumnProvenance, codebook: Codebook) -> str:
    """Return the model with its settings, and its prompt or the hypotheses that an NLI model has instead."""
    settings = ", ".join(f"{name}={value}" for name, value in record.llm_settings.items() if name != "name")
    description = f"{record.llm_name} ({settings})" if settings else record.llm_name
    if record.llm_name.startswith("nli:") and not codebook.inferred:
        description += f", which tested the hypotheses {_quote_all(list(create_hypotheses(codebook).values()))},"
    if record.prompt_name:
        description += f" with the prompt {record.prompt_name}"
    if 0 < len(record.prompt_text) <= MAX_QUOTED_PROMPT_LENGTH:
        description += f" ({_quote_all([record.prompt_text])})"
    if record.fewshot_count:
        description += f" and {record.fewshot_count} labelled examples"
    return description.removesuffix(",")


def _describe_column(posts: Posts, column: str) -> str:
    sources = [_describe_source(record, posts.codebook) for record, _ in count_cell_sources(posts, column)]
    if not sources:
        return f'The machine labels are the column "{column}", for which no model or prompt is recorded.'
    return f"The machine labels came from {' and '.join(dict.fromkeys(sources))}."


def _describe_run(run: Run) -> str:
    assert isinstance(run.system, ModelSystem)
    description = f"The machine labels came from the classifier {run.name} (run {run.directory.name})"
    for column, record in run.system.provenance.items():
        description += f", which read the {column} from {_describe_source(record, run.codebook)}"
    if run.is_cross_validated:
        description += f", with out-of-fold predictions for its training posts ({run.system.cv_fold_count} folds)"
    return f"{description}."


def _describe_sample(posts: Posts, sample: GoldSample) -> list[str]:
    rows = sample.rows

    def count_posts(mask: pd.Series) -> int:
        return int(rows.loc[mask, "post"].nunique())

    gold_count = sample.count_gold_rows(rows.index)
    if sample.rounds:
        designs = [f"{count_posts(is_drawn):,} posts ({description})" for description, _, is_drawn in sample.rounds]
        sentences = [
            f"A probability sample of {' and of '.join(designs)} was drawn, and gave {gold_count:,} gold labels."
        ]
    else:
        sentences = [
            f"The {gold_count:,} labelled posts have no recorded design, and were assumed to be a random sample."
        ]
    is_unrated, is_sampled = find_drawn_rows(posts) & ~rows["is_known"], rows["probability"] > 0
    is_bounded = ~rows["is_known"] & (rows["is_counted"] | is_sampled)
    counts = {
        "The labels of {} in the sample were missing, and were assumed to be so at random.": is_unrated & ~is_bounded,
        "For {} with no label that the sample does not represent, the intervals allow any label.": is_bounded,
        "For {}, tied votes were divided equally among the tied labels.": rows["is_gold"] & rows["is_tied"],
        "The labels of {} from outside the sample or from training were counted, and represented no other post.": (
            rows["is_counted"] & rows["is_known"] & ~rows["is_gold"]
        ),
    }
    return sentences + [
        sentence.format(format_count(count_posts(mask), "post")) for sentence, mask in counts.items() if mask.any()
    ]


def _format_agreement(name: str, agreement: Agreement) -> str:
    if agreement.value is None:
        return f"an undefined {name} on {format_count(agreement.rows, 'post')}"
    interval = f"95% CI {agreement.low:.2f} to {agreement.high:.2f}"
    return f"{name} = {agreement.value:.2f} ({interval}, {agreement.rows:,} posts)"


def _describe_raters(posts: Posts, sample: GoldSample) -> list[str]:
    ratings = read_ratings(posts, posts.codebook)
    if ratings.empty:
        return []
    if result := measure_agreement(posts, dict(ratings.items())):
        alpha = _format_agreement("Krippendorff's alpha", result.krippendorff_alpha)
        rating_counts = (ratings != "").sum(axis=1).loc[lambda counts: counts > 0]
        count_range = " to ".join(map(str, sorted({rating_counts.min(), rating_counts.max()})))
        raters = f"{ratings.shape[1]} raters"
        if rating_counts.min() < ratings.shape[1]:
            raters += f" ({count_range} for each post)"
        sentences = [f"The labels are the majority votes of {raters}, who agreed with {alpha}."]
    else:
        sentences = ["Each post had one rater, so the agreement between raters was not measured."]
    labels, majority_labels = posts.rows["label"], find_majority_labels(count_votes(ratings, posts.codebook.names))
    is_decided = sample.rows["is_gold"] & (labels != "") & (labels != majority_labels)
    if decided_count := int(sample.rows.loc[is_decided, "post"].nunique()):
        sentences.append(f"For {format_count(decided_count, 'post')}, the gold label was instead decided by hand.")
    return sentences


def _describe_machine_agreement(predictions: CorpusPredictions, sample: GoldSample) -> list[str]:
    posts, is_gold, sentences = predictions.posts, sample.rows["is_gold"], []
    labels = {"gold": posts.rows["label"].where(is_gold, ""), "machine": predictions.machine.labels}
    if result := measure_agreement(posts, labels):
        kappa = _format_agreement("Cohen's kappa", result.pairwise_kappa["gold", "machine"])
        exclusions = {"ties": sample.rows["is_tied"], "abstentions": labels["machine"] == ""}
        excluded = " and ".join(name for name, mask in exclusions.items() if (mask & is_gold).any())
        scope = f"the sample without {excluded}" if excluded else "the sample"
        sentences.append(f"In {scope}, the machine agreed with the gold labels with {kappa}.")
    if abstention_count := (labels["machine"] == "").sum():
        sentences.append(f"The corpus has {format_count(abstention_count, 'post')} on which the machine abstained.")
    return sentences
