"""The settings of the built-in models. An ablation is a setting. The field names are public and stored."""

import math
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stancelab.data.checks import DEFAULT_TOKEN_BUDGET

ENCODERS = {
    "bert": "google-bert/bert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "kebert": "kornosk/polibertweet-political-twitter-roberta-mlm",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "deberta": "MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
    "deberta-large": "MoritzLaurer/deberta-v3-large-zeroshot-v2.0",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "sentence-t5": "sentence-transformers/sentence-t5-base",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
    "swin": "microsoft/swinv2-base-patch4-window12-192-22k",
    "dinov2": "facebook/dinov2-small",
    "siglip": "google/siglip-base-patch16-224",
    "clip": "openai/clip-vit-base-patch32",
    "vilt": "dandelin/vilt-b32-mlm",
    "blip": "Salesforce/blip-itm-base-coco",
}
TARGET_PROMPTS = (
    "{last_word}",
    "{target}",
    "stance on {target}",
    "What is the stance on {target}?",
    "The stance on {target} is:",
)
MIN_STEP_COUNT = 150


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    text_encoder: str = Field("bert", description="A short name, a Hugging Face model or a directory.")
    image_encoder: str = Field("vit", description="A short name, a Hugging Face model or a directory.")
    tune_text: bool = Field(True, description="Train the text encoder.")
    tune_image: bool = Field(False, description="Train the image encoder.")
    epochs: int | None = Field(None, ge=1, description="By default 3, or up to 10 to give a small table 150 steps.")
    batch_size: int | None = Field(None, ge=1, description="By default 16, or 8 under 1,000 training rows.")
    lr_text: float = Field(5e-5, gt=0, description="Peak learning rate of the text encoder.")
    lr_image: float = Field(2e-5, gt=0, description="Peak learning rate of the image encoder.")
    lr_head: float = Field(1e-3, gt=0, description="Peak learning rate of the layers that are not pretrained.")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's weight decay, applied to matrices only.")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout in the layers above the encoders.")
    max_tokens: int = Field(DEFAULT_TOKEN_BUDGET, ge=16, description="Maximum input length, up to the encoder's limit.")
    class_weights: bool = Field(False, description="Weight each class's loss by the inverse of its frequency.")
    mixed_precision: bool = Field(True, description="Multiply in 16 bits, on a GPU or a CPU that has bfloat16.")

    default_epoch_count: ClassVar[int] = 3

    @property
    def encoders(self) -> dict[str, str]:
        """The name of each encoder in use, by its setting."""
        return {role: name for role, name in self if role.endswith("_encoder")}

    @property
    def input_files(self) -> list[str]:
        """The paths of the files that training reads besides the table and the encoders."""
        return []

    def drop_input_files(self) -> Self:
        """Return these settings without `input_files`, which a trained model no longer reads."""
        return self

    def stores_encoder(self, role: str) -> bool:
        """Return whether a saved model contains all weights of the encoder that the setting `role` names."""
        return self.tune_text if role == "text_encoder" else self.tune_image

    def get_schedule(self, row_count: int) -> tuple[int, int]:
        """Return the batch size and the epoch count for `row_count` training rows."""
        batch_size = self.batch_size or (8 if row_count < 1000 else 16)
        min_epoch_count = math.ceil(MIN_STEP_COUNT / math.ceil(row_count / batch_size))
        return batch_size, self.epochs or min(10, max(self.default_epoch_count, min_epoch_count))


class AutoSettings(Settings):
    text_encoder: str = Field("deberta-large", description="An NLI model. `deberta` needs less memory.")
    sentence_encoder: str = Field("sentence-t5", description="A sentence-embedding model, with mean pooling.")
    image_encoder: str = Field("siglip", description="The image encoder, which is always frozen.")
    epochs: int | None = Field(None, ge=1, description="By default 2, or up to 10 to give a small table 150 steps.")
    lr_text: float = Field(6e-5, gt=0, description="Peak learning rate of the text encoder's upper layers.")
    class_weights: bool = Field(False, description="Predict as if all labels were equally frequent.")
    sentences: bool = Field(True, description="Fit a probe on the sentence encoder.")
    per_target: bool = Field(True, description="Also fit an image probe for each target with 50 training rows.")
    images: bool = Field(True, description="Fit an image probe, and keep it if it lowers the held-out loss.")

    default_epoch_count: ClassVar[int] = 2

    @model_validator(mode="after")
    def _check_image_is_frozen(self) -> Self:
        if self.tune_image:
            raise ValueError("tune_image=true is not supported by auto; use --model concat")
        return self

    @property
    def encoders(self) -> dict[str, str]:
        is_unused = {"sentence_encoder": not self.sentences, "image_encoder": not self.images}
        return {role: name for role, name in super().encoders.items() if not is_unused.get(role)}

    def stores_encoder(self, role: str) -> bool:
        return False


class TMPTSettings(Settings):
    lr_head: float = Field(1e-4, gt=0, description="Peak learning rate of the dense layers.")
    lr_prompt: float = Field(1e-3, gt=0, description="Peak learning rate of the prompts.")
    hidden: int = Field(768, ge=8, multiple_of=4, description="Width of each modality's dense layer.")
    text_prompt: bool = Field(True, description="Put the target's prompt before the post.")
    wording: int = Field(5, ge=1, le=len(TARGET_PROMPTS), description="Which of the paper's five prompt templates.")
    soft_prompt: bool = Field(False, description="Tune the text prompt's embeddings, for each target.")
    visual_prompt: bool = Field(True, description="Put each target's prompt tokens before the patches.")
    visual_tokens: int = Field(7, ge=1, le=64, description="Number of visual prompt tokens.")
    visual_depth: Literal["shallow", "deep"] = Field("shallow", description="Prompt the first layer, or every one.")
    target_pictures: dict[str, str] = Field({}, description="An image for each target, to initialize its prompt.")
    prompt_dropout: float = Field(0.2, ge=0, lt=1, description="Dropout on the visual prompt.")
    fusion: Literal["concat", "attention", "gat"] = Field("concat", description="How text and image are fused.")

    @property
    def input_files(self) -> list[str]:
        return list(self.target_pictures.values())

    def drop_input_files(self) -> Self:
        return self.model_copy(update={"target_pictures": {}})


class DiMESettings(Settings):
    lr_head: float = Field(2e-4, gt=0, description="Peak learning rate of the experts and the gate.")
    alignment: bool = Field(True, description="Keep the alignment expert.")
    margin: float = Field(1.0, ge=0, description="Margin of the triplet losses.")
    temperature: float = Field(1.0, gt=0, description="Temperature of the gate's softmax.")
    fuse_layers: int = Field(1, ge=1, description="Transformer layers in each Fuse block.")


class JTMoSettings(Settings):
    lr_head: float = Field(2e-4, gt=0, description="Peak learning rate of the projections and the classifier.")
    joint: bool = Field(True, description="Keep the joint module, which reads the post with the caption.")
    fusion: bool = Field(True, description="Project the three vectors to one width before concatenation.")


class CLIPSettings(Settings):
    text_encoder: str = Field("clip", description="A CLIP model.")
    image_encoder: str = Field("clip", description="The same CLIP model.")
    lr_text: float = Field(1e-5, gt=0, description="Peak learning rate of the text encoder.")


class MemeCLIPSettings(CLIPSettings):
    tune_text: bool = Field(False, description="Train the text encoder.")
    epochs: int | None = Field(10, ge=1, description="The number of epochs, of which dev selects one.")
    batch_size: int | None = Field(16, ge=1, description="The number of rows in a step.")
    lr_head: float = Field(1e-4, gt=0, description="Peak learning rate of the projections, adapters and classifier.")
    hidden: int = Field(1024, ge=8, multiple_of=4, description="Width of each modality's projection.")
    adapter_ratio: float = Field(0.2, ge=0, le=1, description="The adapter's share of each modality's vector.")
    label_init: bool = Field(True, description="Initialize the classifier from the embeddings of the labels' names.")


class FakefindSettings(Settings):
    image_encoder: str = Field("resnet", description="A short name, a Hugging Face model or a directory.")
    hidden: int = Field(256, ge=8, multiple_of=2, description="Width of the GRU branches and of each fused part.")
    filters: int = Field(100, ge=1, description="Number of filters of each width in each label's CNN.")


class ViLTSettings(Settings):
    text_encoder: str = Field("vilt", description="The whole model; `image_encoder` is not used.")


class BLIPSettings(Settings):
    text_encoder: str = Field("blip", description="The whole model; `image_encoder` is not used.")
