"""The script that a competent user writes: DataLoader workers, dynamic padding, bfloat16 and fused AdamW."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

from benchmarks.gpu.fixtures import LABELS, TARGETS, exclude_cudnn_attention
from stancelab.backend.device import get_device

BATCH_SIZE, EVALUATION_BATCH_SIZE, EPOCH_COUNT, MAX_TOKENS, PROMPT_LENGTH = 16, 128, 3, 256, 7


class BaselineModel(nn.Module):
    """Tuned BERT and frozen ViT. With `has_prompts`, gradients flow through ViT to each target's tokens, as in TMPT."""

    def __init__(self, text_encoder: str, image_encoder: str, has_prompts: bool) -> None:
        super().__init__()
        options = {"add_pooling_layer": False, "use_kernels": False}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(text_encoder)
        self.bert = transformers.BertModel.from_pretrained(text_encoder, **options)
        self.vit = transformers.ViTModel.from_pretrained(image_encoder, **options).requires_grad_(False)
        size = self.bert.config.hidden_size
        self.prompts = nn.Embedding(len(TARGETS), PROMPT_LENGTH * size) if has_prompts else None
        self.text_dense, self.image_dense = nn.Linear(size, size), nn.Linear(size, size)
        self.classifier = nn.Linear(2 * size, len(LABELS))
        self.to(get_device())

    def forward(self, input_ids: Tensor, pixels: Tensor, targets: Tensor) -> Tensor:
        with (
            torch.autocast(input_ids.device.type, torch.bfloat16, enabled=input_ids.is_cuda),
            exclude_cudnn_attention(),
        ):
            text = self.bert(input_ids, attention_mask=(input_ids > 0)[:, None, None]).last_hidden_state[:, 0]
            states = self.vit.embeddings(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
            if self.prompts:
                prompts = self.prompts(targets).unflatten(1, (PROMPT_LENGTH, -1))
                states = torch.cat([states[:, :1], prompts, states[:, 1:]], 1)
            for layer in self.vit.layers:
                states = layer(states)
            features = torch.cat([self.text_dense(text), self.image_dense(self.vit.layernorm(states)[:, 0])], 1)
            return self.classifier(functional.leaky_relu(features)).float()


class ImageDataset(Dataset):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __getitem__(self, row: int) -> tuple[int, np.ndarray]:
        return row, decode_directly(self.paths[row])


def decode_directly(path: str) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))


class BatchLoader:
    """Yields the model's inputs and the labels of some rows, on the device."""

    def __init__(self, model: BaselineModel, posts: pd.DataFrame, has_rationales: bool, is_training: bool) -> None:
        texts = [("The stance on " + posts["target"] + " is: " + posts["text"]).tolist()]
        texts += [posts["rationale"].tolist()] if has_rationales else []
        tokens = model.tokenizer(*texts, truncation=True, max_length=MAX_TOKENS, padding=True, return_tensors="np")
        self.input_ids, self.lengths = torch.from_numpy(tokens["input_ids"]), tokens["attention_mask"].sum(1)
        self.targets = torch.tensor(pd.Index(TARGETS).get_indexer(posts["target"]))
        self.labels = torch.tensor(pd.Index(LABELS).get_indexer(posts["label"]))
        is_gpu = get_device().type == "cuda"
        self.loader = DataLoader(
            ImageDataset(posts["image"].tolist()),
            BATCH_SIZE if is_training else EVALUATION_BATCH_SIZE,
            sampler=SubsetRandomSampler(range(len(posts))) if is_training else range(len(posts)),
            num_workers=min(12, os.process_cpu_count() or 1) if is_gpu else 0,
            multiprocessing_context="fork" if is_gpu else None,
            persistent_workers=is_gpu,
            pin_memory=is_gpu,
        )

    def __iter__(self) -> Iterator[list[Tensor]]:
        for rows, pixels in self.loader:
            input_ids = self.input_ids[rows, : self.lengths[rows.numpy()].max()]
            tensors = input_ids, pixels, self.targets[rows], self.labels[rows]
            yield [tensor.to(get_device(), non_blocking=True) for tensor in tensors]


@torch.no_grad()
def _evaluate(model: BaselineModel, loader: BatchLoader) -> Tensor:
    model.eval()
    return torch.cat([model(*inputs).cpu() for *inputs, _ in loader])


def train_baseline(model: BaselineModel, posts: pd.DataFrame, weights_path: Path, has_rationales: bool = True) -> None:
    """Train, score dev after each epoch and test at the end, and save the trained weights."""
    loaders = {
        split: BatchLoader(model, rows, has_rationales, split == "train") for split, rows in posts.groupby("split")
    }
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(parameters.values(), 5e-5, fused=True)
    for _ in range(EPOCH_COUNT):
        model.train()
        for *inputs, labels in loaders["train"]:
            optimizer.zero_grad()
            functional.cross_entropy(model(*inputs), labels).backward()
            nn.utils.clip_grad_norm_(parameters.values(), 1.0, foreach=True)
            optimizer.step()
        _evaluate(model, loaders["dev"])
    _evaluate(model, loaders["test"])
    save_file({name: parameter.detach() for name, parameter in parameters.items()}, weights_path)


def predict_baseline(model: BaselineModel, posts: pd.DataFrame, weights_path: Path) -> Tensor:
    model.load_state_dict(load_file(weights_path), strict=False)
    return _evaluate(model, BatchLoader(model, posts, has_rationales=True, is_training=False))
