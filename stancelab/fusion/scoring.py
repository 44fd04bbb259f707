"""Run a network over a dataset. The host waits for the device once, at the end."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from stancelab.backend.device import autocast, get_device_kind
from stancelab.backend.memory import run_in_parts
from stancelab.evaluation.metrics import compute_count_metrics, count_outcomes
from stancelab.fusion.inputs.dataset import Dataset
from stancelab.fusion.module import ModelOutput, StanceModule
from stancelab.utils.progress import track_progress

MAX_BATCH_SIZES = {"cpu": 16, "gpu": 256}
MAX_BATCH_TOKEN_COUNT = 32768


@dataclass
class Scores:
    probabilities: np.ndarray
    details: dict[str, np.ndarray]
    features: np.ndarray
    """The classifier's input for the rows that were requested."""

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(
            np.concatenate([part.probabilities for part in parts]),
            {name: np.concatenate([part.details[name] for part in parts]) for name in parts[0].details},
            np.concatenate([part.features for part in parts]),
        )


@torch.no_grad()
def score_dataset(
    model: StanceModule, dataset: Dataset, feature_count: int = 0, title: str | None = "Scoring"
) -> Scores:
    """Return the scores of a non-empty dataset in row order, with the features of its first `feature_count` rows."""
    model.eval()
    device_kind = get_device_kind()

    def run_model(rows: list[int]) -> ModelOutput:
        batch = dataset.collate(rows)
        # A CPU scores in float32, in which the result does not depend on the padding.
        with autocast(model.settings.mixed_precision and device_kind == "gpu"):
            output = model(batch)
        # A view would keep the encoder's whole output alive.
        output.features = output.features[:, : None if feature_count else 0].clone()
        return output

    batches = dataset.create_inference_batches(MAX_BATCH_SIZES[device_kind], MAX_BATCH_TOKEN_COUNT)
    outputs: list[ModelOutput] = []
    with track_progress(title or "", len(dataset) if title else 0) as advance:
        for rows in batches:
            outputs += run_in_parts(run_model, rows)
            advance(len(rows))
    inverse_order = np.argsort(np.concatenate(batches))

    def gather(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return torch.cat(tensors).cpu().to(dtype)[inverse_order]

    return Scores(
        gather([output.logits for output in outputs], torch.float64).softmax(-1).numpy(),
        {
            name: gather([output.details[name] for output in outputs], torch.float64).numpy()
            for name in outputs[0].details
        },
        gather([output.features for output in outputs], torch.float32)[:feature_count].numpy(),
    )


def compute_macro_f1(probabilities: np.ndarray, labels: np.ndarray) -> float:
    counts = count_outcomes(labels, probabilities.argmax(1), probabilities.shape[1])
    return float(compute_count_metrics(counts)["macro_f1"][0])


def compute_log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(probabilities[range(len(labels)), labels] + 1e-12).mean())
