"""The state of an unfinished training, from which it resumes."""

import json
import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from stancelab.fusion.records import EpochResult
from stancelab.fusion.weights import load_tensors, save_tensors
from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    history: list[EpochResult]
    model_tensors: dict[str, Tensor]
    best_tensors: dict[str, Tensor]
    optimizer_state: dict[int, dict[str, Tensor]]
    scaler_state: dict[str, Any]

    def save(self, path: Path) -> None:
        optimizer_tensors = {
            f"{index}/{name}": value for index, state in self.optimizer_state.items() for name, value in state.items()
        }
        sections = {"model": self.model_tensors, "best": self.best_tensors, "optimiser": optimizer_tensors}
        tensors = {
            f"{section}/{name}": value.cpu() for section, items in sections.items() for name, value in items.items()
        }
        history = [epoch.model_dump() for epoch in self.history]
        metadata = {"history": json.dumps(history), "scaler": json.dumps(self.scaler_state)}
        save_tensors(tensors, path, metadata | {"checksum": _compute_checksum(tensors, metadata)})

    @classmethod
    def load(cls, path: Path) -> Self:
        sections: dict[str, dict[str, Tensor]] = {"model": {}, "best": {}, "optimiser": {}}
        for key, tensor in load_tensors(path).items():
            section, _, name = key.partition("/")
            sections[section][name] = tensor.clone()
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in sections["optimiser"].items():
            index, _, name = key.partition("/")
            optimizer_state.setdefault(int(index), {})[name] = tensor
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        history = [EpochResult.model_validate(epoch) for epoch in json.loads(metadata["history"])]
        return cls(history, sections["model"], sections["best"], optimizer_state, json.loads(metadata["scaler"]))


def delete_damaged_checkpoint(path: Path) -> None:
    """Delete the checkpoint at `path` if it is damaged, so that training restarts at the first epoch."""
    if not path.exists():
        return
    with suppress(InputError):
        tensors = load_tensors(path)
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        checksum = metadata.pop("checksum", None)  # Earlier versions stored none.
        if metadata.keys() == {"history", "scaler"} and checksum in (None, _compute_checksum(tensors, metadata)):
            return
    logger.warning(f"The checkpoint {path} is damaged, so training restarts at the first epoch.")
    path.unlink()


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    checksum = zlib.crc32(json.dumps([sorted(tensors), metadata], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
