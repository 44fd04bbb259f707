"""The text encoders of `auto`: mean-pooled, and truncated above the last layer that is pooled."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from stancelab.backend import deberta
from stancelab.backend.device import autocast
from stancelab.backend.memory import run_in_parts
from stancelab.fusion.encoders.text import TextEncoder, batch_by_length, get_model_inputs
from stancelab.fusion.inputs.columns import InputColumn, TokenBatch, TokenColumn
from stancelab.fusion.inputs.store import TensorStore
from stancelab.fusion.inputs.tokenization import TokenSequence
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings
from stancelab.utils.progress import track_progress

TUNED_LAYER_COUNT = 6
MAX_STORED_STATE_BYTES = 4e9
"""About 40,000 posts. For any others, the lower layers run each time."""


class MeanPoolingEncoder(TextEncoder):
    """A frozen encoder that averages the tokens' states at each of `depths`, where 1 is the last layer."""

    def __init__(self, settings: Settings, resources: SharedResources, depths: tuple[float, ...]) -> None:
        self._depths = depths
        super().__init__(settings.model_copy(update={"tune_text": False}), resources)
        self.pooled_layers = self._get_pooled_layers(self.model)
        self.frozen_layer_count = max(
            self.pooled_layers[-1] - TUNED_LAYER_COUNT, (self.model.config.num_hidden_layers + 1) // 3
        )
        self.output_size = self.model.config.hidden_size * len(self.pooled_layers)
        self.is_copy, self.trained_weights_digest = False, ""
        self.lower_states: StateCache | None = None
        if self.frozen_layer_count and deberta.can_run_layers(self.model):
            key = StateCache, self.pretrained.digest, self.precision_key, self.frozen_layer_count, settings.max_tokens
            self.lower_states = resources.get_preprocessor(key, lambda: StateCache(resources))

    def _get_pooled_layers(self, model: Any) -> list[int]:
        return sorted({round(depth * model.config.num_hidden_layers) for depth in self._depths})

    def get_model_variant(self) -> Any:
        return self._depths

    def load_pretrained_model(self) -> Any:
        model = super().load_pretrained_model()
        layer_count = model.config.num_hidden_layers
        stacks = (
            path
            for path, module in model.named_modules()
            if type(module) is nn.ModuleList and len(module) == layer_count
        )
        model.layer_stack_path = next(stacks, "")
        if model.layer_stack_path:
            del model.get_submodule(model.layer_stack_path)[self._get_pooled_layers(model)[-1] :]
        return model

    def create_trainable_copy(self) -> Self:
        """Return an encoder that pools the last layer, trains the upper layers, and shares the lower ones with this.

        A model whose layers share their weights, such as ALBERT, is trained whole.
        """
        path = self.model.layer_stack_path
        upper_layers = self.model.get_submodule(path)[self.frozen_layer_count :] if path else self.model
        frozen_parameters = set(self.parameters()) - set(upper_layers.parameters())
        shared = [self.pretrained, self.resources, self.builder, self.lower_states, *frozen_parameters]
        memo: dict[int, Any] = {id(value): value for value in shared}
        encoder = copy.deepcopy(self, memo)
        for parameter in upper_layers.parameters():
            memo[id(parameter)].requires_grad_(True)
        encoder.is_trainable = encoder.is_copy = True
        encoder.pooled_layers, encoder.output_size = self.pooled_layers[-1:], self.model.config.hidden_size
        return encoder

    def freeze(self) -> None:
        """Cache a trained copy's output from now on, under the digest of its weights."""
        checksum = hashlib.sha256()
        for parameter in self.parameters():
            if parameter.requires_grad:
                checksum.update(parameter.detach().cpu().numpy().data)
        self.is_trainable, self.trained_weights_digest = False, checksum.hexdigest()

    def get_key_component(self, item: TokenSequence) -> Any:
        return *super().get_key_component(item), self.pooled_layers, self.trained_weights_digest

    def create_item_column(self, items: Sequence[TokenSequence | None]) -> InputColumn:
        if self.is_trainable and self.lower_states and self.resources.is_caching:
            missing = {item for item in items if item and item not in self.lower_states.store}
            with track_progress("Encoding with the lower layers", len(missing)) as advance:
                for sequences, _ in self._compute_lower_states(missing if self.lower_states.has_capacity else ()):
                    advance(len(sequences))
                    if not self.lower_states.has_capacity:
                        break
        return super().create_item_column(items)

    def create_input_column(self, items: Sequence[TokenSequence]) -> TokenColumn:
        return StateColumn(items, self) if self.lower_states else super().create_input_column(items)

    @torch.no_grad()
    def _run_lower_layers(self, sequences: Sequence[TokenSequence]) -> Tensor:
        batch = super().create_input_column(sequences).collate(range(len(sequences)))
        inputs = get_model_inputs(batch, self.model.config)
        mask = inputs.pop("attention_mask")
        with autocast(self.mixed_precision):
            embeddings = self.model.embeddings(**inputs)
            states = deberta.run_layers(self.model, slice(self.frozen_layer_count), embeddings, mask)[-1]
        return states.half() if self.mixed_precision else states

    def _compute_lower_states(self, items: Iterable[TokenSequence]) -> Iterator[tuple[list[TokenSequence], Tensor]]:
        for sequences in batch_by_length(items):
            states = torch.cat(run_in_parts(self._run_lower_layers, sequences))
            # Only the copy is certain to get posts, which are encoded again, rather than other columns.
            if self.is_copy and self.lower_states and self.lower_states.has_capacity and self.resources.is_caching:
                self.lower_states.store.update(sequences, states)
            yield sequences, states

    def get_lower_states(self, items: Sequence[TokenSequence], length: int) -> Tensor:
        """Return the output of the frozen layers, shaped [items, length, hidden size]."""
        states: dict[TokenSequence, Tensor] = {}
        if self.lower_states and self.resources.is_caching:
            states = {item: self.lower_states.store[item] for item in items if item in self.lower_states.store}
        for sequences, computed in self._compute_lower_states(set(items) - states.keys()):
            states.update(zip(sequences, computed, strict=True))
        padded = [functional.pad(states[item], (0, 0, 0, length - len(states[item]))) for item in items]
        return torch.stack(padded).float()

    def encode(self, batch: TokenBatch) -> Tensor:
        mask = batch.get_mask(batch.lengths).long()
        if batch.hidden_states is None:
            states = self.model(**get_model_inputs(batch, self.model.config), output_hidden_states=True).hidden_states
        else:
            upper_states = deberta.run_layers(
                self.model, slice(self.frozen_layer_count, None), batch.hidden_states, mask
            )
            states = dict(enumerate([batch.hidden_states, *upper_states], self.frozen_layer_count))
        sums = torch.cat([(states[layer].float() * mask[..., None]).sum(1) for layer in self.pooled_layers], -1)
        return sums / batch.lengths[:, None]


class StateCache:
    """The output of a DeBERTa's frozen layers, which the probe, every epoch and every seed reuse."""

    def __init__(self, resources: SharedResources) -> None:
        self._directory = resources.cache.directory
        self.clear()

    def clear(self) -> None:
        self.store = TensorStore[TokenSequence](self._directory)

    @property
    def has_capacity(self) -> bool:
        return self.store.byte_count < MAX_STORED_STATE_BYTES


class StateColumn(TokenColumn):
    """Tokens, with the output of the frozen layers of `encoder`."""

    def __init__(self, sequences: Sequence[TokenSequence], encoder: MeanPoolingEncoder) -> None:
        super().__init__(sequences, encoder.model.config.pad_token_id or 0)
        self.encoder = encoder

    def collate(self, rows: Sequence[int]) -> TokenBatch:
        batch, items = self.collate_sequences([self.sequences[row] for row in rows])
        return batch._replace(hidden_states=self.encoder.get_lower_states(items, batch.input_ids.shape[1]))
