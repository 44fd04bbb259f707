"""Save runs without training a model or prompting an LLM."""

import numpy as np
import pandas as pd

from stancelab import load
from stancelab.data.provenance import ColumnProvenance
from stancelab.fusion.records import DatasetInfo
from stancelab.runs.layout import get_probability_columns, get_run_directory
from stancelab.runs.store import count_labels_by_target, save_run
from stancelab.runs.systems import TokenCounts, TrainedSystem, UnitResult, ZeroShotSystem
from stancelab.utils.files import compute_digest


def create_provenance(llm, prompt="Reason about {text}."):
    return ColumnProvenance(
        llm_settings={"name": llm},
        prompt_name="why.txt",
        prompt_text=prompt,
        prompt_tokens=12_000,
        completion_tokens=3_400,
        tokens_per_post=77,
    )


def save_trained_run(data, name, accuracy, seeds=(1,), source=None, runs="runs", **fields):
    """Save a run whose predictions are correct with the probability `accuracy`.

    With a `source`, the model reads the rationale, which has that provenance. `fields` are those of `TrainedSystem`.
    """
    posts = load(data)
    test, train, labels = posts.require_split("test"), posts.select_labelled("train"), posts.codebook.names
    use = ["rationale"] if source else []
    digest = compute_digest([name, accuracy, list(seeds), repr(source), repr(fields), test.compute_fingerprint()])
    rng, gold = np.random.default_rng(int(digest, 16)), pd.Index(labels).get_indexer(test.rows["label"])
    predictions = []
    for seed in seeds:
        predicted = (gold + (rng.random(len(gold)) > accuracy) * rng.integers(1, len(labels), len(gold))) % len(labels)
        weights = rng.random((len(gold), len(labels))) + np.eye(len(labels))[predicted]
        table = pd.DataFrame(weights / weights.sum(1, keepdims=True), columns=get_probability_columns(labels))
        predictions.append(
            table.assign(seed=seed, key=test.rows["key"].tolist(), prediction=np.array(labels)[predicted])
        )
    unit = UnitResult(
        directory_name="unit",
        target="",
        seed=seeds[0],
        dataset_info=DatasetInfo(labels=labels, targets=sorted(set(train.rows["target"])), has_images=False),
        required_columns=use,
        best_epoch=1,
        dev_macro_f1=accuracy,
        history=[],
        parameter_count=1,
        seconds_per_post=1,
    )
    defaults = {
        "model": "text",
        "use": use,
        "protocol": "pooled",
        "seeds": list(seeds),
        "encoder_digests": {"text_encoder": "0"},
        "provenance": dict.fromkeys(use, source),
        "training_fingerprint": digest,
        "train_row_count": len(train),
        "train_label_counts": count_labels_by_target(train),
        "units": [unit],
    }
    system = TrainedSystem(**defaults | fields)
    return save_run(get_run_directory(runs, name, digest), name, system, test, pd.concat(predictions))


def save_cot_run(data, name, verdicts, reply):
    """Save a run of an LLM that gave `reply` to every test row, with `verdicts` in the order of those rows."""
    test = load(data).require_split("test")
    system = ZeroShotSystem(
        settings={"name": "vllm:m", "prompt": "why.txt@0", "cot": True},
        prompt_text="Why?",
        tokens=TokenCounts(prompt_tokens=1, completion_tokens=1),
    )
    predictions = test.rows[["key"]].assign(seed=0, prediction=verdicts, llm_reply=reply)
    return save_run(get_run_directory("runs", name, "0"), name, system, test, predictions)
