"""Randomly initialized encoders with the architectures of the defaults."""

import string
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.fixtures import TARGETS, WORDS
from stancelab.backend.device import get_device

SMALL_SIZE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
DEBERTA_LARGE = {
    **{"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
    **{"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "share_att_key": True},
    **{"vocab_size": 128_100, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
}
PROMPT_WORDS = ["the", "stance", "on", "is", "author", "in", "favor", "of", *" ".join(TARGETS).split()]


def _create_model(name: str, small: bool) -> transformers.PreTrainedModel:
    size = SMALL_SIZE if small else {}
    match name:
        case "bert":
            return transformers.BertModel(transformers.BertConfig(**size))
        case "deberta":
            return transformers.DebertaV2Model(transformers.DebertaV2Config(**DEBERTA_LARGE | size))
        case "t5":
            size = {"d_model": 32, "num_layers": 3} if small else {"d_model": 768, "num_layers": 12, "num_heads": 12}
            return transformers.T5EncoderModel(transformers.T5Config(**size, d_ff=4 * size["d_model"]))
        case "vit":
            return transformers.ViTModel(transformers.ViTConfig(**size))
        case _:
            return transformers.SiglipModel(transformers.SiglipConfig(text_config=SMALL_SIZE, vision_config=size))


def create_encoder(directory: Path, name: str, small: bool) -> str:
    """Save a random `bert`, `deberta`, `t5`, `vit` or `siglip` unless it exists, and return its directory."""
    if not (path := directory / name).exists():
        with get_device():
            torch.manual_seed(0)
            _create_model(name, small).save_pretrained(path)
        if name in ("vit", "siglip"):
            transformers.ViTImageProcessorPil().save_pretrained(path)
        else:
            tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *".:", *PROMPT_WORDS]
            vocabulary = {token: index for index, token in enumerate(dict.fromkeys([*tokens, *WORDS]))}
            transformers.BertTokenizer(vocab=vocabulary).save_pretrained(path)
    return str(path)
