"""The training loop. The host waits for the device only at the end of an epoch."""

import logging
import math
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stancelab.backend.device import autocast, copy_to_device, get_device, get_device_kind, get_half_dtype
from stancelab.backend.memory import create_out_of_memory_error, is_out_of_memory, report_out_of_memory
from stancelab.fusion.checkpoint import Checkpoint
from stancelab.fusion.inputs.columns import ArrayColumn
from stancelab.fusion.inputs.dataset import Batch, Dataset
from stancelab.fusion.module import StanceModule
from stancelab.fusion.records import EpochResult, TrainingCallback
from stancelab.fusion.scoring import compute_log_loss, compute_macro_f1, score_dataset
from stancelab.utils.errors import StancelabError
from stancelab.utils.progress import track_progress

logger = logging.getLogger(__name__)

WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0
MICRO_BATCH_TOKEN_COUNTS = {"cpu": 2048, "gpu": 8192}
"""The gradient of a batch with more tokens is accumulated over micro-batches, to bound its memory."""
MIN_CHECKPOINT_SECONDS = 20.0
"""A shorter epoch is faster to repeat than to save."""
_LABEL_KEY = "__labels__"


class TrainingOptions(NamedTuple):
    seed: int
    checkpoint_path: Path | None = None
    title: str = "Training"
    callback: TrainingCallback | None = None


class TrainingSummary(NamedTuple):
    history: list[EpochResult]
    best_epoch: int
    dev_macro_f1: float


def select_best_epoch(history: list[EpochResult]) -> EpochResult:
    return max(history, key=lambda epoch: (epoch.dev_macro_f1, -epoch.dev_loss))


def _create_optimizer(model: StanceModule) -> torch.optim.AdamW:
    """Return AdamW with weight decay on matrices only."""
    groups, assigned = [], set()
    for module, peak_rate in model.get_learning_rates():
        parameters = [value for value in module.parameters() if value.requires_grad and value not in assigned]
        assigned.update(parameters)
        for is_matrix, weight_decay in (True, model.settings.weight_decay), (False, 0.0):
            if members := [parameter for parameter in parameters if (parameter.dim() == 2) == is_matrix]:
                groups.append({"params": members, "peak_lr": peak_rate, "weight_decay": weight_decay})
    return torch.optim.AdamW(groups, fused=True)


class Trainer:
    """Trains with warm-up and linear decay, and restores the epoch with the best dev macro F1, then the least loss."""

    def __init__(self, model: StanceModule, options: TrainingOptions) -> None:
        self.model, self.options = model, options
        uses_float16 = model.settings.mixed_precision and get_half_dtype() == torch.float16
        self.optimizer = _create_optimizer(model)
        self.scaler = torch.GradScaler(enabled=uses_float16)
        self.history: list[EpochResult] = []
        self.best_tensors: dict[str, Tensor] = {}
        self._micro_batch_token_count = MICRO_BATCH_TOKEN_COUNTS[get_device_kind()]
        self._class_weights: Tensor | None = None

    def fit(self, train: Dataset, labels: np.ndarray, dev: Dataset, dev_labels: np.ndarray) -> TrainingSummary:
        batch_size, epoch_count = self.model.settings.get_schedule(len(train))
        if self.model.settings.class_weights:
            counts = np.bincount(labels, minlength=len(self.model.info.labels))
            weights = len(labels) / (counts.clip(min=1) * np.count_nonzero(counts))
            self._class_weights = copy_to_device(torch.from_numpy(weights).float())
        train.columns[_LABEL_KEY] = ArrayColumn(labels)
        self._resume()
        for epoch in range(len(self.history), epoch_count):
            start_time = time.monotonic()
            loss = self.run_epoch(train, batch_size, epoch, epoch_count)
            probabilities = score_dataset(self.model, dev).probabilities
            result = EpochResult(
                epoch=epoch + 1,
                loss=loss,
                dev_macro_f1=compute_macro_f1(probabilities, dev_labels),
                dev_loss=compute_log_loss(probabilities, dev_labels),
                seconds=time.monotonic() - start_time,
            )
            self._record_epoch(result, epoch_count)
        self.model.load_stored_tensors(self.best_tensors)
        best_epoch = select_best_epoch(self.history)
        return TrainingSummary(self.history, best_epoch.epoch, best_epoch.dev_macro_f1)

    def _record_epoch(self, result: EpochResult, epoch_count: int) -> None:
        self.history.append(result)
        logger.info(
            f"{self.options.title}, epoch {result.epoch}/{epoch_count}: "
            f"loss {result.loss:.3f}, dev macro F1 {result.dev_macro_f1:.3f}"
        )
        tensors = self.model.get_trainable_state_dict()
        if not self.best_tensors:
            self.best_tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        elif select_best_epoch(self.history) is result:
            for name, tensor in tensors.items():
                self.best_tensors[name].copy_(tensor)
        path = self.options.checkpoint_path
        if path and result.seconds >= MIN_CHECKPOINT_SECONDS and result.epoch < epoch_count:
            optimizer_state = self.optimizer.state_dict()["state"]
            Checkpoint(self.history, tensors, self.best_tensors, optimizer_state, self.scaler.state_dict()).save(path)
        if self.options.callback:
            self.options.callback(result)

    def _resume(self) -> None:
        if not (path := self.options.checkpoint_path) or not path.exists():
            return
        checkpoint = Checkpoint.load(path)
        self.history, self.best_tensors = checkpoint.history, checkpoint.best_tensors
        self.model.load_stored_tensors(checkpoint.model_tensors)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": checkpoint.optimizer_state})
        if checkpoint.scaler_state:
            self.scaler.load_state_dict(checkpoint.scaler_state)
        logger.info(f"{self.options.title} resumes after epoch {len(self.history)}.")

    def run_epoch(self, train: Dataset, batch_size: int, epoch: int, epoch_count: int) -> float:
        """Return the mean loss. The randomness depends only on the seed and `epoch`, so resuming changes nothing."""
        rng = random.Random(f"{self.options.seed} {epoch}")
        torch.manual_seed(rng.getrandbits(63))
        self.model.train()
        batches = train.create_training_batches(batch_size, rng)
        step_count = len(batches) * epoch_count
        warmup_count = math.ceil(WARMUP_FRACTION * step_count)
        loss_sum = torch.zeros((), device=get_device())
        with track_progress(f"{self.options.title}, epoch {epoch + 1}/{epoch_count}", len(train)) as advance:
            for step, rows in enumerate(batches, epoch * len(batches)):
                factor = min((step + 1) / warmup_count, (step_count - step) / (step_count - warmup_count + 1))
                for group in self.optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * factor
                loss_sum += self._compute_gradients(train, rows)
                self._update_weights()
                advance(len(rows))
        if not math.isfinite(loss := loss_sum.item() / len(train)):
            settings = self.model.settings
            raise StancelabError(
                f"{self.options.title} diverged in epoch {epoch + 1}; "
                f"reduce lr_text={settings.lr_text:g} or lr_head={settings.lr_head:g}."
            )
        return loss

    def _compute_gradients(self, train: Dataset, rows: list[int]) -> Tensor:
        """Return the sum of the rows' losses. If memory runs out, use micro-batches of half the size from then on."""
        while True:
            parts = train.split_batch(rows, self._micro_batch_token_count)
            try:
                return torch.stack([self._accumulate_gradients(train.collate(part), len(rows)) for part in parts]).sum()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(parts[0]) == 1:
                    raise create_out_of_memory_error() from None
            self.optimizer.zero_grad()
            self._micro_batch_token_count = len(parts[0]) // 2 * max(1, *(train.token_counts[row] for row in rows))
            logger.warning(
                f"Out of memory. Accumulating each batch's gradient over {len(parts[0]) // 2} rows at a time."
            )

    def _accumulate_gradients(self, micro_batch: Batch, batch_size: int) -> Tensor:
        with autocast(self.model.settings.mixed_precision):
            output, labels = self.model(micro_batch), micro_batch[_LABEL_KEY]
            loss = functional.cross_entropy(output.logits, labels, self._class_weights, reduction="sum")
            loss = loss + len(labels) * sum(output.losses.values())
        self.scaler.scale(loss / batch_size).backward()
        return loss.detach()

    def _update_weights(self) -> None:
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        with report_out_of_memory("for the optimizer's state"):
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
