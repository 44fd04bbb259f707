"""Text encoders: BERT and its relatives, T5's encoder, and CLIP's text model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
import transformers
from torch import Tensor

from stancelab.backend.deberta import limit_relative_positions
from stancelab.backend.device import get_device_kind, get_half_dtype
from stancelab.backend.memory import run_in_parts
from stancelab.fusion.encoders.base import Encoder
from stancelab.fusion.inputs.columns import InputColumn, TokenBatch, TokenColumn
from stancelab.fusion.inputs.tokenization import SequenceBuilder, TextInput, TokenSequence
from stancelab.fusion.pretrained import Pretrained
from stancelab.fusion.resources import SharedResources
from stancelab.fusion.settings import Settings

MIN_FEATURE_BATCH_SIZE = 16
FEATURE_BATCH_TOKEN_COUNTS = {"cpu": 2048, "gpu": 32768}
BROADCAST_MASK_MODEL_TYPES = {"albert", "bert", "distilbert", "roberta", "xlm-roberta"}
"""These accept a 4D attention mask. Given a 2D one, transformers waits for the device to see if it has padding."""


def get_sequence_builder(
    pretrained: Pretrained, config: Any, max_tokens: int, resources: SharedResources
) -> SequenceBuilder:
    def create_builder() -> SequenceBuilder:
        tokenizer = pretrained.load(transformers.AutoTokenizer)
        position_offset = 2 if config.pad_token_id == 1 else 0  # RoBERTa and its relatives count positions from 2.
        position_count = getattr(config, "max_position_embeddings", max_tokens) - position_offset
        return SequenceBuilder(tokenizer, min(max_tokens, tokenizer.model_max_length, position_count))

    return resources.get_preprocessor((SequenceBuilder, pretrained.digest, max_tokens), create_builder)


def get_model_inputs(batch: TokenBatch, config: Any) -> dict[str, Tensor]:
    """Return the keyword arguments of a transformers model's `forward`."""
    mask = batch.get_mask(batch.lengths)
    accepts_4d_mask = config.model_type in BROADCAST_MASK_MODEL_TYPES and config._attn_implementation == "sdpa"
    inputs = {"input_ids": batch.input_ids, "attention_mask": mask[:, None, None] if accepts_4d_mask else mask.long()}
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (~batch.get_mask(batch.first_segment_lengths)).long()
    return inputs


def batch_by_length(sequences: Iterable[TokenSequence]) -> Iterator[list[TokenSequence]]:
    """Yield batches of sequences of equal length, since padding would affect 16-bit results."""
    ordered = sorted(sequences, key=lambda sequence: (len(sequence.ids), sequence))
    for length, group in groupby(ordered, lambda sequence: len(sequence.ids)):
        members = list(group)
        size = max(MIN_FEATURE_BATCH_SIZE, FEATURE_BATCH_TOKEN_COUNTS[get_device_kind()] // length)
        yield from (members[start : start + size] for start in range(0, len(members), size))


class TextEncoder(Encoder[TokenSequence]):
    """Encodes a text as the state of its first token or, for CLIP, as the projected state of its last token."""

    def __init__(self, settings: Settings, resources: SharedResources, *, is_prompted: bool = False) -> None:
        pretrained = Pretrained(settings.text_encoder, resources.cache)
        model_type = pretrained.config.model_type
        overflows = model_type == "t5" and get_half_dtype() == torch.float16  # Sentence-T5's values exceed 270,000.
        super().__init__(
            pretrained,
            resources,
            is_trainable=settings.tune_text,
            is_prompted=is_prompted,
            mixed_precision=settings.mixed_precision and not overflows,
        )
        self.load_model(self.load_pretrained_model, variant=self.get_model_variant())
        config = self.model.config
        self.builder = get_sequence_builder(pretrained, config, settings.max_tokens, resources)
        self.output_size = config.projection_dim if model_type == "clip" else config.hidden_size

    def get_model_variant(self) -> Any:
        """Return whatever, besides the class and the weights, determines the result of `load_pretrained_model`."""

    def load_pretrained_model(self) -> Any:
        config = self.pretrained.config
        if config.model_type == "clip":
            config.text_config.projection_dim = config.projection_dim
            return self.pretrained.load_model(transformers.CLIPTextModelWithProjection, config=config.text_config)
        model_class = transformers.T5EncoderModel if config.model_type == "t5" else transformers.AutoModel
        model = self.pretrained.load_model(model_class)
        self.check_modality(model, "input_ids", "a text")
        limit_relative_positions(model)
        if "pooler" in dict(model.named_children()):
            model.pooler = None
        return model

    def create_column(self, inputs: Sequence[TextInput]) -> InputColumn:
        """Tokenize each row's texts, and return the column whose batches `forward` takes."""
        return self.create_item_column(self.builder.build_sequences(inputs))

    def create_item_column(self, items: Sequence[TokenSequence | None]) -> InputColumn:
        column = super().create_item_column(items)
        if self.is_cached:
            column.sequences = items
        return column

    def create_input_column(self, items: Sequence[TokenSequence]) -> TokenColumn:
        return TokenColumn(items, self.model.config.pad_token_id or 0)

    def get_key_component(self, item: TokenSequence) -> Any:
        return len(item.ids), item.ids, item.first_segment_length

    def compute_features(self, items: Sequence[TokenSequence]) -> Iterator[tuple[Sequence[TokenSequence], Tensor]]:
        def encode_sequences(sequences: Sequence[TokenSequence]) -> Tensor:
            batch = self.create_input_column(sequences).collate(range(len(sequences)))
            with self.autocast():
                return self.encode(batch)

        for sequences in batch_by_length(items):
            yield sequences, torch.cat(run_in_parts(encode_sequences, sequences))

    def encode(self, batch: TokenBatch) -> Tensor:
        states: Tensor = self.model(**get_model_inputs(batch, self.model.config)).last_hidden_state
        if hasattr(self.model, "text_projection"):
            return self.model.text_projection(states.take_along_dim(batch.lengths[:, None, None] - 1, 1)[:, 0])
        return states[:, 0]
