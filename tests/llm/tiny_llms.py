"""Tiny, randomly initialized chat models of the real classes, with a byte-level tokenizer."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<image>", "<video>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL_TOKENS += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<think>", "</think>"]
SPECIAL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TOKEN_IDS = {token: index for index, token in enumerate(SPECIAL_TOKENS)}
VOCABULARY = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠS", "fa", "Ġfa"]
MERGES = [("Ġ", "S"), ("f", "a"), ("Ġ", "fa")]
CONTEXT_LENGTH = 512
SIZE = {"hidden_size": 64, "intermediate_size": 68, "num_hidden_layers": 2, "num_attention_heads": 4}
# Large initial weights make the replies depend on every token and position.
TEXT_CONFIG = SIZE | {
    "num_key_value_heads": 2,
    "vocab_size": len(VOCABULARY),
    "max_position_embeddings": CONTEXT_LENGTH,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION_CONFIG = SIZE | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
STOP_IDS = [2, *range(60, len(VOCABULARY), 20)]
"""Frequent enough that replies end at different lengths."""

TEXT_ARCHITECTURES = ["llama", "mistral", "qwen2", "qwen3"]
VISION_ARCHITECTURES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "idefics3", "smolvlm"]
FALLBACK_TEXT_ARCHITECTURES = ["lfm2", "falcon_h1", "sliding_mistral"]
FALLBACK_VISION_ARCHITECTURES = ["gemma3"]


def create_chat_template(image_text: str = "") -> str:
    return (
        "{% for message in messages %}{{ message.role | capitalize }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'image' %}" + image_text + " {% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %} {% endfor %}Assistant:"
    )


def create_tokenizer(**named_tokens):
    """Return a tokenizer that adds a BOS token, which the chat template lacks, as LLaVA's does."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={"image_token": "<image>", "video_token": "<video>", **named_tokens},
        chat_template=create_chat_template(),
    )


def _create_qwen_vl(architecture):
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    # The published Qwen2-VL and Qwen2.5-VL declare a window that they do not use.
    window_config = {} if architecture == "qwen3_vl" else {"sliding_window": 16, "use_sliding_window": False}
    vision_config = {"depth": 2, "num_heads": 2, "hidden_size": 64, "patch_size": 4, "initializer_range": 0.2}
    vision_config |= {
        "qwen2_vl": {"embed_dim": 32},
        "qwen2_5_vl": {"intermediate_size": 68, "out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"intermediate_size": 64, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    }[architecture]
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=TEXT_CONFIG | {"rope_parameters": rope_parameters, "head_dim": 16} | window_config,
        vision_config=vision_config,
        image_token_id=TOKEN_IDS["<image>"],
        video_token_id=TOKEN_IDS["<video>"],
        vision_start_token_id=TOKEN_IDS["<|vision_start|>"],
        vision_end_token_id=TOKEN_IDS["<|vision_end|>"],
    )
    processor_class, video_processor_class = {
        "qwen2_vl": (transformers.Qwen2VLProcessor, transformers.Qwen2VLVideoProcessor),
        "qwen2_5_vl": (transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor),
        "qwen3_vl": (transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor),
    }[architecture]
    image_processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 64 * 64}
    )
    template = create_chat_template("<|vision_start|><image><|vision_end|>")
    return config, processor_class(image_processor, create_tokenizer(), video_processor_class(), template)


def _create_llava():
    config = transformers.LlavaConfig(
        text_config=TEXT_CONFIG | {"model_type": "llama"},
        vision_config=VISION_CONFIG | {"model_type": "clip_vision_model"},
        image_token_index=TOKEN_IDS["<image>"],
    )
    return config, transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        create_tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=create_chat_template("<image>"),
    )


def _create_idefics(architecture):
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=TEXT_CONFIG | {"model_type": "llama"},
        vision_config=VISION_CONFIG,
        image_token_id=TOKEN_IDS["<image>"],
        pad_token_id=0,
        scale_factor=2,
    )
    # SmolVLMProcessor needs the optional num2words package, and produces the same inputs for images.
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return config, transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes),
        create_tokenizer(),
        image_seq_len=4,
        chat_template=create_chat_template("<image>"),
    )


def _create_gemma3():
    layer_types = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3Config(
        text_config=TEXT_CONFIG | {"head_dim": 16, "sliding_window": 16, "layer_types": layer_types},
        vision_config=VISION_CONFIG,
        mm_tokens_per_image=4,
        image_token_index=TOKEN_IDS["<image>"],
        boi_token_index=TOKEN_IDS["<|vision_start|>"],
        eoi_token_index=TOKEN_IDS["<|vision_end|>"],
        tie_word_embeddings=False,
    )
    return config, transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        create_tokenizer(boi_token="<|vision_start|>", eoi_token="<|vision_end|>"),
        chat_template=create_chat_template("<|vision_start|>"),
        image_seq_length=4,
    )


def _create_config_and_processor(architecture):
    match architecture:
        case "qwen2_vl" | "qwen2_5_vl" | "qwen3_vl":
            return _create_qwen_vl(architecture)
        case "idefics3" | "smolvlm":
            return _create_idefics(architecture)
        case "llava":
            return _create_llava()
        case "gemma3":
            return _create_gemma3()
    options = {
        "mistral": {"sliding_window": None},
        "sliding_mistral": {"sliding_window": 16},
        "qwen3": {"head_dim": 32},
        "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
        "lfm2": {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False},
    }.get(architecture, {})
    config = transformers.AutoConfig.for_model(architecture.removeprefix("sliding_"), **TEXT_CONFIG, **options)
    return config, create_tokenizer()


def get_auto_class(architecture):
    is_vision_model = architecture in VISION_ARCHITECTURES + FALLBACK_VISION_ARCHITECTURES
    return transformers.AutoModelForImageTextToText if is_vision_model else transformers.AutoModelForCausalLM


def save_tiny_llm(architecture: str, directory: Path) -> None:
    config, processor = _create_config_and_processor(architecture)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = get_auto_class(architecture).from_config(config)
        if architecture == "gemma3":  # Its projection is initialized to zero, which would hide the image.
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.generation_config.eos_token_id = STOP_IDS
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
