"""Tiny, randomly initialised models of the real classes, and tables that they can learn."""

import random
import string

import pandas as pd

FILLER = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
LABELS = ["favor", "against", "neutral"]
WORDS = [*FILLER, *LABELS, "the", "stance", "on", "is", "what", "trams", "cars", "boats", "yes", "no", "maybe"]
SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
PATCHES = {"image_size": 32, "patch_size": 8}


class TinyEncoders:
    """`encoders("bert")` returns the directory of a tiny BERT."""

    def __init__(self, directory):
        self.directory = directory

    def __call__(self, architecture):
        path = self.directory / architecture
        if not path.exists():
            import torch

            with torch.random.fork_rng():
                torch.manual_seed(0)
                for component in create_components(architecture):
                    component.save_pretrained(path)
        return str(path)


def create_components(architecture):
    import transformers

    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *(f"##{c}" for c in letters), *".:?[]"]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    text_config = SIZE | {"vocab_size": len(tokens), "pad_token_id": 0}
    image_processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "\u0120", *string.ascii_letters, *".:?"]
    builders = {
        "bert": lambda: (
            transformers.BertModel(transformers.BertConfig(**text_config, max_position_embeddings=128)),
            tokenizer,
        ),
        "distilbert": lambda: (
            transformers.DistilBertModel(
                transformers.DistilBertConfig(vocab_size=len(tokens), dim=32, n_layers=1, n_heads=2, hidden_dim=64)
            ),
            tokenizer,
        ),
        "deberta": lambda: (
            transformers.DebertaV2Model(
                transformers.DebertaV2Config(
                    **text_config,
                    relative_attention=True,
                    position_buckets=32,
                    pos_att_type=["p2c", "c2p"],
                    type_vocab_size=0,
                )
            ),
            tokenizer,
        ),
        "t5": lambda: (
            transformers.T5EncoderModel(
                transformers.T5Config(vocab_size=len(tokens), d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
            ),
            tokenizer,
        ),
        "albert": lambda: (
            transformers.AlbertModel(transformers.AlbertConfig(**text_config, embedding_size=16)),
            tokenizer,
        ),
        "siglip": lambda: (
            transformers.SiglipModel(
                transformers.SiglipConfig(
                    text_config=text_config | {"bos_token_id": 2, "eos_token_id": 3}, vision_config=SIZE | PATCHES
                )
            ),
            image_processor,
        ),
        "roberta": lambda: (
            transformers.RobertaModel(
                transformers.RobertaConfig(
                    **SIZE, vocab_size=len(pieces), max_position_embeddings=130, type_vocab_size=1
                )
            ),
            transformers.RobertaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[]),
        ),
        "vit": lambda: (transformers.ViTModel(transformers.ViTConfig(**SIZE, **PATCHES)), image_processor),
        "dinov2": lambda: (transformers.Dinov2Model(transformers.Dinov2Config(**SIZE, **PATCHES)), image_processor),
        "resnet": lambda: (
            transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
            image_processor,
        ),
        "swin": lambda: (
            transformers.Swinv2Model(
                transformers.Swinv2Config(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=4)
            ),
            image_processor,
        ),
        "clip": lambda: (
            transformers.CLIPModel(
                transformers.CLIPConfig(
                    text_config=text_config | {"bos_token_id": 2, "eos_token_id": 3},
                    vision_config=SIZE | PATCHES,
                    projection_dim=16,
                )
            ),
            tokenizer,
            image_processor,
        ),
        "vilt": lambda: (
            transformers.ViltModel(transformers.ViltConfig(**text_config, **PATCHES)),
            tokenizer,
            transformers.ViltImageProcessorPil(size={"shortest_edge": 32}, size_divisor=8),
        ),
        "blip": lambda: (
            transformers.BlipForImageTextRetrieval(
                transformers.BlipConfig(
                    text_config=text_config | {"bos_token_id": 2, "sep_token_id": 3}, vision_config=SIZE | PATCHES
                )
            ),
            tokenizer,
            image_processor,
        ),
    }
    return builders[architecture]()


def create_table(row_count=240, seed=0, targets=("trams",), signal_column="rationale"):
    """Return posts of filler words, whose label appears only in `signal_column`."""
    rng = random.Random(seed)
    labels = [LABELS[index % 3] for index in range(row_count)]
    columns = {
        name: [" ".join(rng.choices(FILLER, k=rng.randint(4, 7))) for _ in labels]
        for name in ("text", "rationale", "summary", "caption")
    }
    columns[signal_column] = [
        f"{words}. stance: {label}" for words, label in zip(columns[signal_column], labels, strict=True)
    ]
    split = [("train", "train", "dev", "test")[index // 3 % 4] for index in range(row_count)]
    row_targets = [rng.choice(targets) for _ in labels]
    return pd.DataFrame(
        {
            "id": [f"p{index}" for index in range(row_count)],
            "target": row_targets,
            "label": labels,
            "split": split,
            **columns,
        }
    )
